"""Evidence from the lines that a failing case runs, beside those of the nearest cases that pass."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.diagnose.boundary import Boundary, Condition
from attnspec.diagnose.lines.running import Run, run
from attnspec.diagnose.lines.statements import Source, Statement

Clue = tuple[Statement, float]  # how much speaks against a statement
# What only failures run outweighs the branch that leads there, and a mere mention of their option.
ONLY_FAILING, SKIPS, LEADS_THERE, MENTIONS = 2.0, 2.0, 1.0, 1.25
MOST_TELLING = 12  # when more statements share one clue, it singles out none
MOST_TRIED = 3  # neighbours across one condition


def neighbours(subject: Subject, law: Law, case: Case, condition: Condition) -> Iterator[Case]:
    """Cases that differ from `case` in one field, which puts them outside the condition. Nearest first."""
    name = condition.field
    values: list[Any] = [getattr(type(case), name), *law.cases.axes.get(name, ())]
    if name in case.ladders:
        values = sorted(case.ladders[name], key=lambda size: abs((size or 0) - case.size(name)))
        values = [size for size in values if (size or 0) <= 2 * case.size(name) + 2]
    for other in (case.but(**{name: value}) for value in dict.fromkeys(values)):
        if not condition.holds(other) and subject.takes(other):
            yield other


def needs_of(law: Law, case: Case) -> list[Condition]:
    """The boundary leaves out what every case of the law has."""

    def has(feature: str) -> Condition:
        return Condition(feature, lambda other: feature in other.features(), case.features()[feature][0])

    return [has(feature) for feature in sorted(law.cases.needs & case.features().keys())]


def passing_runs(subject: Subject, law: Law, case: Case, boundary: Boundary, general: bool) -> list[Run]:
    """One for each condition of the failure that a neighbour can do without."""
    agrees = type(subject).assert_agrees
    tests = [(condition, agrees if general else law.body) for condition in boundary.conditions]
    tests += [] if general else [(condition, agrees) for condition in needs_of(law, case)]
    found: list[Run] = []
    for condition, body in tests:
        others = islice(neighbours(subject, law, case, condition), MOST_TRIED)
        runs = (run(body, subject, other) for other in others)
        found += islice((one for one in runs if one.failed is False), 1)
    return found


def statements_of(one: Run, source: Source) -> list[Statement]:
    return list(dict.fromkeys(filter(None, map(source.at, one.lines))))


def options_between(failing: Run, passing: Run) -> set[str]:
    """The parameters that get something else in the failing run, other tensors aside."""
    return {
        name
        for name, value in failing.arguments.items()
        if (other := passing.arguments.get(name)) != value
        and not (isinstance(value, dict) and isinstance(other, dict))
    }


def telling(statements: list[Statement], weight: float) -> list[Clue]:
    distinct = list(dict.fromkeys(statements))
    return [(one, weight) for one in distinct] if len(distinct) <= MOST_TELLING else []


def branch_clues(failing: Run, passing: list[Run], source: Source) -> Iterator[Clue]:
    ran = statements_of(failing, source)
    functions = dict.fromkeys(filter(None, (one.function for one in ran)))
    reachable = [one for function in functions for one in source.within(function)]

    def last_guard(statement: Statement) -> list[Statement]:
        """The branch at which the failing run turned away from it."""
        guard = statement.guard
        return [] if guard is None else [guard] if guard in ran else last_guard(guard)

    options = {name for other in passing for name in options_between(failing, other)}
    handling = [one for one in reachable if one.reads & options]
    clues: Counter[Clue] = Counter()
    entered = set()
    for other in passing:
        theirs = statements_of(other, source)
        only = [one for one in ran if one not in theirs]
        ways_in = [one.guard for one in only if one.guard and one.guard in theirs]
        skips = [guard for one in theirs if one not in ran for guard in last_guard(one)]
        unreached = [one for one in handling if one not in ran and one in theirs]
        # Where the two runs take the two arms of a branch, the arm not taken was not due.
        unreached = [one for one in unreached if one.is_a_branch or one.guard not in ways_in]
        clues.update(telling(only, ONLY_FAILING))
        clues.update(telling(ways_in, LEADS_THERE))
        clues.update(telling([guard for guard in skips if guard not in ways_in], SKIPS))
        clues.update(telling(unreached, SKIPS + MENTIONS))
        entered.update(ways_in)
    clues.update(telling([one for one in handling if one in ran and one not in entered], MENTIONS))
    # A clue that several conditions give is worth more, but it is still one clue.
    return ((statement, weight * times**0.5) for (statement, weight), times in clues.items())
