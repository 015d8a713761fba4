"""Gives each finding its cause, and groups the clauses that one cause breaks."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnspec.core.boundary import Boundary, Survey
from attnspec.core.cases import Axes, Case
from attnspec.core.errors import Discard, Rejected, Undecided
from attnspec.core.evidence import fails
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
    done = {check.clause: check for _, group in causes(checks, laws, subject) for check in group}
    return with_equal_messages_joined([done.get(check.clause, check) for check in checks])


def causes(checks: list[Check], laws: list[Law], subject: Subject) -> Iterator[tuple[Boundary, list[Check]]]:
    """For each cause, its boundary and the checks that it breaks, the plainest first."""
    by_name = {law.name: law for law in laws}
    pending = [
        failure_of(check, by_name[check.counterexample["law"]], subject)
        for check in checks
        if check.counterexample and check.counterexample.get("law") in by_name
    ]
    pending.sort(key=lambda f: (f.check.status, not f.check.diagnosis, not f.general, *size_of(f.check)))
    while pending:
        leader, *others = pending
        boundary, check = explained(leader, laws, subject)
        same = [other.check for other in others if shares_cause(other, leader, boundary)]
        pending = [other for other in others if other.check not in same]
        yield (
            boundary,
            [check, *(replace(c, diagnosis=check.diagnosis, same_cause_as=check.clause) for c in same)],
        )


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
    if check.status == "fail" and case.trace is None:
        # A sharper law may fail on values that the oracle lets pass, though not on ordinary ones.
        for variant in [case] if law.cause else case.variants({"scores": ("normal",)}):
            if verdict_of(type(subject).assert_agrees, subject, variant):
                return Failure(check, law, variant, general=True)
    return Failure(check, law, case, general=False)


def verdict_of(body: Body, subject: Subject, case: Case) -> bool | None:
    with trial(case):
        return fails(body, subject, case)


def explained(failure: Failure, laws: list[Law], subject: Subject) -> tuple[Boundary, Check]:
    case, boundary = failure.case, Boundary([])
    cause = None if case.trace else attempt(case, partial(subject.unsteadiness, case))
    if not cause:  # or else no boundary holds still
        boundary = boundary_of(failure, laws, subject)
        finder = type(subject).explain if failure.general else failure.law.cause
        found = partial(finder, subject, case, boundary) if callable(finder) else lambda: finder
        cause = " ".join(filter(None, (attempt(case, found), failure.check.diagnosis)))
    where = f"It fails only with {'; '.join(boundary.texts)}." if boundary.texts else None
    if failure.general and not cause and not where:
        where = "It fails on many kinds of input: no one option or size was found to be needed."
    with trial(shown := type(case).from_recipe(failure.example["case"])):
        example = failure.example | subject.illustrate(shown) | {"boundary": boundary.texts}
    diagnosis = " ".join(filter(None, (cause, where))) or None
    return boundary, replace(failure.check, diagnosis=diagnosis, counterexample=example)


def attempt(case: Case, explanation: Callable[[], str | None]) -> str | None:
    """A subject that refuses or fails the calls of an explanation goes without it."""
    with contextlib.suppress(AssertionError, Discard, Rejected, Undecided), trial(case):
        return explanation()
    return None


def boundary_of(failure: Failure, laws: list[Law], subject: Subject) -> Boundary:
    # The oracle judges any case. Another law judges only its own, so only those are varied.
    spaces = [law.cases for law in laws] if failure.general else [failure.law.cases]
    spaces = [space for space in spaces if space.case is type(failure.case)]
    axes: Axes = {
        name: tuple(dict.fromkeys(value for space in spaces for value in space.axes.get(name, ())))
        for name in dict.fromkeys(name for space in spaces for name in space.axes)
    }
    if failure.general:  # any option can be turned off
        axes = {
            name: tuple(dict.fromkeys((*values, getattr(type(failure.case), name))))
            for name, values in axes.items()
        }
    judge = partial(verdict_of, type(subject).assert_agrees if failure.general else failure.law.body, subject)
    needs = frozenset() if failure.general else failure.law.cases.needs

    def verdict(case: Case) -> bool | None:
        return judge(case) if case.features().keys() >= needs else None

    repeats = failure.case.trace is None and verdict(failure.case) and verdict(failure.case)
    return Survey(failure.case, axes, verdict, subject).boundary() if repeats else Boundary([])


def shares_cause(other: Failure, leader: Failure, boundary: Boundary) -> bool:
    """A shrunk case keeps only what its failure needs, so one inside the boundary has the same cause."""
    if other.check.status != leader.check.status:
        return False
    if other.check.diagnosis and leader.check.diagnosis:
        return other.check.diagnosis == leader.check.diagnosis
    if other.case.trace is not None:  # its recipe does not describe its inputs
        return True
    if leader.law.cause and not leader.general and not other.case.features().keys() >= leader.law.cases.needs:
        return False
    return leader.check.status == "fail" and boundary.holds(other.case)
