"""Hands a failing case, forced or drawn, to Hypothesis's shrinker."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes

from attnspec.core.cases import Case, Space
from attnspec.core.generate import SETTINGS
from attnspec.core.subject import Subject

# Counted, not timed, so that a seed gives the same counterexample on every machine.
MOST_TRIALS = {"fast": 150, "slow": 60, "compiled": 20}
SIMPLE_SEEDS = (0, 1, 2)


def shrink(failing: Case, space: Space, subject: Subject, fails: Callable[[Case], bool]) -> Case:
    ladders = {**failing.ladders, "seed": SIMPLE_SEEDS}
    space = replace(space, axes={name: ladders.get(name, ()) for name in ladders} | dict(space.axes))
    if subject.pace != "fast":  # one leap in all sizes spares the shapes in between
        leaps = (failing.but(**{name: sizes[n] for name, sizes in failing.ladders.items()}) for n in (0, 1))
        fitted = filter(None, (subject.fit(case, space) for case in leaps))
        failing = next((case for case in fitted if case.work() < failing.work() and fails(case)), failing)
    paths: dict[str, list[Any]] = {}
    for name, values in {**space.axes, **ladders}.items():
        own = getattr(failing, name)
        simpler = values[: values.index(own)] if own in values else values
        if name in ladders and own is not None:
            simpler = tuple(size for size in simpler if size is None or size < own)
        if simpler:
            paths[name] = [*simpler, own]
    verdicts = {failing: True}

    def case_at(steps: tuple[int, ...]) -> Case | None:
        row = {name: path[step] for (name, path), step in zip(paths.items(), steps, strict=True)}
        case = failing.but(**row)
        return case if case == failing else subject.fit(case, space)

    def still_fails(case: Case) -> bool:
        if case not in verdicts:  # remembered, so that even a flaky subject looks steady to Hypothesis
            affordable = len(verdicts) < MOST_TRIALS[subject.pace] and case.work() <= failing.work()
            verdicts[case] = affordable and fails(case)
        return verdicts[case]

    smallest = failing

    @hypothesis.settings(SETTINGS, database=StartFrom(paths), phases=[Phase.reuse, Phase.shrink])
    @hypothesis.seed(0)
    @hypothesis.given(st.tuples(*(st.integers(0, len(path) - 1) for path in paths.values())))
    def search(steps: tuple[int, ...]) -> None:
        nonlocal smallest
        if (case := case_at(steps)) is not None and still_fails(case):
            smallest = case  # Hypothesis ends by replaying its best
            raise StillFails

    with contextlib.suppress(StillFails):
        search()
    return smallest


class StillFails(Exception):
    pass


class StartFrom(InMemoryExampleDatabase):
    """Offers the end of every path as a saved failure. The spare choice marks it as not yet shrunk."""

    def __init__(self, paths: dict[str, list[Any]]) -> None:
        super().__init__()
        self.choices = choices_to_bytes([*(len(path) - 1 for path in paths.values()), 0])

    def fetch(self, key: bytes) -> list[bytes]:
        return [self.choices]
