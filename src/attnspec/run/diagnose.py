"""Gives each finding its cause, and groups the clauses that one cause breaks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnspec.core.boundary import Boundary, Survey, Verdict
from attnspec.core.cases import Axes, Case
from attnspec.core.errors import Discard, Rejected, Undecided
from attnspec.core.laws import Body, Law
from attnspec.core.subject import Subject
from attnspec.core.trial import trial
from attnspec.report.model import Check, size_of


@dataclass(frozen=True)
class Failure:
    check: Check
    law: Law
    case: Case
    general: bool  # the kind's plain comparison with the oracle fails on this case too

    @property
    def example(self) -> dict[str, Any]:
        return self.check.counterexample or {}


def diagnose(checks: list[Check], laws: list[Law], subject: Subject) -> list[Check]:
    """The checks in the same order. The first of each group gets the cause, and the rest point to it."""
    by_name = {law.name: law for law in laws}
    pending = [
        failure_of(check, by_name[check.counterexample["law"]], subject)
        for check in checks
        if check.counterexample and check.counterexample.get("law") in by_name
    ]
    pending.sort(key=lambda f: (f.check.status, not f.check.diagnosis, not f.general, *size_of(f.check)))
    done: dict[str, Check] = {}
    while pending:
        leader, *others = pending
        boundary, check = explained(leader, laws, subject)
        done[check.clause], pending = check, []
        for other in others:
            if shares_cause(other, leader, boundary):
                done[other.check.clause] = replace(
                    other.check, diagnosis=check.diagnosis, same_cause_as=check.clause
                )
            else:
                pending.append(other)
    return with_equal_messages_joined([done.get(check.clause, check) for check in checks])


def with_equal_messages_joined(checks: list[Check]) -> list[Check]:
    """A crash, a hang or a missing feature has no law to replay, so only its message can group it."""
    first: dict[str, str] = {}
    joined = []
    for check in checks:
        if check.status == "fail" and "law" not in (check.counterexample or {}):
            leader = first.setdefault(check.detail, check.clause)
            check = replace(check, same_cause_as=None if leader == check.clause else leader)
        joined.append(check)
    return joined


def failure_of(check: Check, law: Law, subject: Subject) -> Failure:
    assert check.counterexample is not None
    case = law.cases.case.from_recipe(check.counterexample["case"])
    general = (
        check.status == "fail"
        and case.trace is None
        and verdict_of(type(subject).assert_agrees, subject, case)
    )
    return Failure(check, law, case, bool(general))


def verdict_of(body: Body, subject: Subject, case: Case) -> bool | None:
    try:
        with trial(case):
            body(subject, case)
    except AssertionError:
        return True
    except (Discard, Rejected, Undecided):
        return None
    return False


def explained(failure: Failure, laws: list[Law], subject: Subject) -> tuple[Boundary, Check]:
    # The oracle judges any case. Another law judges only its own, so only those are varied.
    spaces = [law.cases for law in laws] if failure.general else [failure.law.cases]
    axes: Axes = {
        name: tuple(dict.fromkeys(value for space in spaces for value in space.axes.get(name, ())))
        for name in dict.fromkeys(name for space in spaces for name in space.axes)
    }
    judge = partial(verdict_of, type(subject).assert_agrees if failure.general else failure.law.body, subject)
    needs = frozenset() if failure.general else failure.law.cases.needs
    verdict: Verdict = lambda case: judge(case) if case.features().keys() >= needs else None  # noqa: E731
    repeats = failure.case.trace is None and verdict(failure.case) and verdict(failure.case)
    boundary = Survey(failure.case, axes, verdict, subject).boundary() if repeats else Boundary([])
    cause = failure.check.diagnosis or (
        subject.explain(failure.case, boundary) if failure.general else failure.law.cause
    )
    where = f"It fails only with {'; '.join(boundary.texts)}." if boundary.texts else None
    if repeats and failure.general and not cause and not where:
        where = "It fails on the plainest inputs: no option or size was found to matter."
    with trial(failure.case):
        example = failure.example | subject.illustrate(failure.case) | {"boundary": boundary.texts}
    diagnosis = " ".join(filter(None, (cause, where))) or None
    return boundary, replace(failure.check, diagnosis=diagnosis, counterexample=example)


def shares_cause(other: Failure, leader: Failure, boundary: Boundary) -> bool:
    """A shrunk case keeps only what its failure needs, so one inside the boundary has the same cause."""
    if other.check.status != leader.check.status:
        return False
    if other.check.diagnosis and leader.check.diagnosis:
        return other.check.diagnosis == leader.check.diagnosis
    if other.case.trace is not None:  # its recipe does not describe its inputs
        return True
    return leader.check.status == "fail" and boundary.holds(other.case)
