"""Gives each finding its cause, and groups the clauses that one cause breaks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from attnspec.core.cases import Axes, Case
from attnspec.core.laws import Body, Law
from attnspec.core.subject import Subject
from attnspec.core.trial import trial
from attnspec.diagnose.boundary import Boundary, Survey
from attnspec.diagnose.diagnoser import diagnoser_for
from attnspec.diagnose.faults import Symptom
from attnspec.diagnose.lines.locating import locate
from attnspec.diagnose.lines.quoting import quoted
from attnspec.infer.attempt import attempt
from attnspec.report.model import Check, size_of

MOST_WORK = 10**8  # a larger case is left unexplained, since that takes hundreds of calls
MOST_ASKED = 8  # other failures of a group, when the first names no cause


@dataclass(frozen=True, eq=False)
class Failure:
    check: Check
    law: Law
    case: Case
    general: bool  # the kind's plain comparison with the oracle fails on this case too

    @property
    def example(self) -> dict[str, Any]:
        return self.check.counterexample or {}

    @property
    def rank(self) -> tuple[object, ...]:
        """Those that prove their cause lead, but a wrong output shows more than a measurement inside does."""
        is_inside = self.general and self.case.looks_inside
        return self.check.status, is_inside, not self.check.diagnosis, not self.general, *size_of(self.check)


def diagnose(checks: list[Check], laws: list[Law], subject: Subject) -> list[Check]:
    """The checks in the same order. The first of each group gets the cause, and the rest point to it."""
    done = {check.clause: check for _, group in causes(checks, laws, subject) for check in group}
    return with_equal_messages_joined([quoted(done.get(check.clause, check)) for check in checks])


@dataclass(frozen=True, eq=False)
class Group:
    """The failures that one cause accounts for. The first is the one that is shown."""

    failures: list[Failure]
    cause: str | None
    boundary: Boundary

    @property
    def is_named(self) -> bool:
        return bool(self.cause) and not isinstance(self.cause, Symptom)

    @property
    def status(self) -> str:
        return self.failures[0].check.status

    def accounts_for(self, earlier: "Group") -> bool:
        leader, other = self.failures[0], earlier.failures[0]
        if self.status != earlier.status:
            return False
        if self.is_named and earlier.is_named:
            return self.cause == earlier.cause
        if self.is_named and leader.general:
            return shares_cause(other, leader, self.boundary)
        # The same trigger, which this group's law feels as soon or sooner.
        alike = self.boundary.fields == earlier.boundary.fields != set()
        return alike and self.status == "fail" and self.boundary.holds(other.case)

    def joined(self, earlier: "Group") -> "Group":
        first, second = (self, earlier) if self.is_named and not earlier.is_named else (earlier, self)
        failures = [*first.failures, *second.failures]
        wider = self.boundary if self.boundary.holds(earlier.failures[0].case) else earlier.boundary
        return Group(failures, first.cause, wider.around([f.case for f in failures if f.general]))

    def checks(self, subject: Subject, alone: bool) -> list[Check]:
        leader, *others = self.failures
        texts, where = self.boundary.texts, None
        if texts:
            where = f"It fails only with {'; '.join(texts)}{'' if alone else ' (other findings aside)'}."
        elif leader.general and not self.cause and subject.pace != "compiled":
            where = "It fails on many kinds of input: no one option or size was found to be needed."
        with trial(shown := type(leader.case).from_recipe(leader.example["case"])):
            example = leader.example | diagnoser_for(subject).illustrate(shown) | {"boundary": texts}
        diagnosis = " ".join(filter(None, (self.cause, where))) or None
        measured = [line for other in others if other.case.looks_inside for line in other.check.location]
        suspects = locate(subject, leader.law, leader.case, self.boundary, general=leader.general)
        usual = attempt(partial(diagnoser_for(subject).suspects, leader.case), leader.case).otherwise([])
        location = list(dict.fromkeys([*leader.check.location, *measured, *suspects, *usual]))
        return [
            replace(leader.check, diagnosis=diagnosis, counterexample=example, location=location),
            *(replace(f.check, diagnosis=diagnosis, same_cause_as=leader.check.clause) for f in others),
        ]


def causes(checks: list[Check], laws: list[Law], subject: Subject) -> Iterator[tuple[Boundary, list[Check]]]:
    """For each cause, its boundary and the checks that it breaks, the plainest first."""
    by_name = {law.name: law for law in laws}
    pending = [
        failure_of(check, by_name[example["law"]], subject)
        for check in checks
        if (example := check.counterexample)
        and example.get("law") in by_name
        and example["work"] <= MOST_WORK
        if not (check.same_cause_as or "boundary" in example or "raised" in example)  # those have their cause
    ]
    pending.sort(key=lambda failure: failure.rank)
    groups: list[Group] = []
    while pending:
        group = first_group(pending, laws, subject, [earlier.boundary for earlier in groups])
        pending = [failure for failure in pending if failure not in group.failures]
        for earlier in [earlier for earlier in groups if group.accounts_for(earlier)]:
            groups.remove(earlier)
            group = group.joined(earlier)
        groups.append(group)
    for group in groups:
        yield group.boundary, group.checks(subject, alone=sum(g.status == group.status for g in groups) == 1)


def first_group(pending: list[Failure], laws: list[Law], subject: Subject, known: list[Boundary]) -> Group:
    leader, *others = pending
    unsteady = unsteadiness(leader, subject)
    # No boundary holds still around an unsteady result.
    boundary = Boundary([]) if unsteady else boundary_of(leader, laws, subject, known)
    failures = [leader, *(other for other in others if shares_cause(other, leader, boundary))]
    group = Group(failures, unsteady or cause_of(leader, boundary, subject), boundary)
    # The smallest case is not always the most telling one.
    for other in [f for f in failures[1:] if f.general or f.law.cause or f.check.diagnosis][:MOST_ASKED]:
        if group.is_named:
            break
        rest = [failure for failure in failures if failure is not other]
        rival = Group([other, *rest], cause_of(other, boundary, subject), boundary)
        group = rival if rival.is_named else group
    if not (
        group.cause or boundary.conditions or leader.general
    ):  # perhaps it failed only after another call
        found = (unsteadiness(other, subject) for other in failures[1:][:MOST_ASKED])
        return replace(group, cause=next(filter(None, found), None))
    return group


def unsteadiness(failure: Failure, subject: Subject) -> str | None:
    case = failure.case
    return None if case.trace else attempt(partial(diagnoser_for(subject).unsteadiness, case), case).value


def with_equal_messages_joined(checks: list[Check]) -> list[Check]:
    """An error, a crash, a hang or a missing feature has no boundary, so its line or message groups it."""
    first: dict[str, str] = {}
    joined = []
    for check in checks:
        example = check.counterexample or {}
        if (
            check.status == "fail"
            and not check.same_cause_as
            and ("raised" in example or "law" not in example)
        ):
            leader = first.setdefault(example.get("raised", check.detail), check.clause)
            check = replace(check, same_cause_as=None if leader == check.clause else leader)
        joined.append(check)
    return joined


def failure_of(check: Check, law: Law, subject: Subject) -> Failure:
    assert check.counterexample is not None
    case = law.cases.case.from_recipe(check.counterexample["case"])
    if check.status == "fail" and case.trace is None:
        # A sharper law may fail on values that the oracle lets pass, though not on ordinary ones.
        for variant in (
            [case] if law.cause else diagnoser_for(subject).variants(case, {"scores": ("normal",)})
        ):
            if verdict_of(type(subject).assert_agrees, subject, variant):
                return Failure(check, law, variant, general=True)
    return Failure(check, law, case, general=False)


def verdict_of(body: Body, subject: Subject, case: Case) -> bool | None:
    return attempt(partial(body, subject, case), case).failed


def cause_of(failure: Failure, boundary: Boundary, subject: Subject) -> str | None:
    """A subject that refuses or fails the calls of an explanation goes without it."""
    case, cause = failure.case, failure.law.cause
    if case.looks_inside and failure.check.diagnosis:
        return failure.check.diagnosis
    if failure.general:
        found = attempt(partial(diagnoser_for(subject).explain, case, boundary), case).value
    else:
        found = attempt(partial(cause, subject, case, boundary), case).value if callable(cause) else cause
    proven = failure.check.diagnosis
    return f"{found} {proven}" if found and proven else found or proven


def boundary_of(failure: Failure, laws: list[Law], subject: Subject, known: list[Boundary]) -> Boundary:
    # The oracle judges any case. Another law judges only its own, so only those are varied.
    spaces = (
        [law.cases for law in laws if not law.cases.deep_only] if failure.general else [failure.law.cases]
    )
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
    if subject.pace == "compiled":
        costly = {*failure.case.ladders, *(["dtype"] if failure.case.dtype == "float32" else [])}
        axes = {name: values for name, values in axes.items() if name not in costly}
    judge = partial(verdict_of, type(subject).assert_agrees if failure.general else failure.law.body, subject)
    needs = frozenset() if failure.general else failure.law.cases.needs
    elsewhere = [boundary for boundary in known if not boundary.holds(failure.case)]

    def verdict(case: Case) -> bool | None:
        accounted_for = any(boundary.holds(case) for boundary in elsewhere)
        return judge(case) if case.features().keys() >= needs and not accounted_for else None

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
