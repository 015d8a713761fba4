"""Makes a failing case, forced or drawn, as small as it can be."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attnspec.core.cases import Case, Space
from attnspec.core.subject import Subject
from attnspec.search.fitting import fit

# Counted, not timed, so that a seed gives the same counterexample on every machine.
MOST_TRIALS = {"fast": 150, "slow": 60, "compiled": 20}
MOST_WORK = 10**10  # of all the trials together
SIMPLE_SEEDS = (0, 1, 2)


def shrink(failing: Case, space: Space, subject: Subject, fails: Callable[[Case], bool]) -> Case:
    from attnspec.search.drawing import simplest  # a quick audit that passes never needs Hypothesis

    ladders = {**failing.ladders, "seed": SIMPLE_SEEDS}
    space = replace(space, axes={name: ladders.get(name, ()) for name in ladders} | dict(space.axes))
    if subject.pace != "fast":  # one leap in all sizes spares the shapes in between
        leaps = (failing.but(**{name: sizes[n] for name, sizes in failing.ladders.items()}) for n in (0, 1))
        fitted = filter(None, (fit(subject, case, space) for case in leaps))
        failing = next((case for case in fitted if case.work() < failing.work() and fails(case)), failing)
    paths: dict[str, tuple[Any, ...]] = {}
    for name, values in {**space.axes, **ladders}.items():
        own = getattr(failing, name)
        simpler = values[: values.index(own)] if own in values else values
        if name in ladders and own is not None:
            simpler = tuple(size for size in simpler if size is None or size < own)
        if simpler:
            paths[name] = (*simpler, own)
    verdicts, budget = {failing: True}, MOST_WORK

    def case_at(row: dict[str, Any]) -> Case | None:
        case = failing.but(**row)
        return case if case == failing else fit(subject, case, space)

    def still_fails(row: dict[str, Any]) -> bool:
        nonlocal budget
        if (case := case_at(row)) is None:
            return False
        if case not in verdicts:  # remembered, so that even a flaky subject looks steady to Hypothesis
            affordable = len(verdicts) < MOST_TRIALS[subject.pace] and case.work() <= min(
                failing.work(), budget
            )
            budget -= affordable * case.work()
            verdicts[case] = affordable and fails(case)
        return verdicts[case]

    return case_at(simplest(paths, still_fails)) or failing
