"""Measures where a fault begins: the conditions of a failing case, each of which it cannot do without."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any

from attnspec.core.cases import Axes, Case
from attnspec.core.precision import precision_of
from attnspec.core.subject import Subject

Verdict = Callable[[Case], bool | None]  # whether a case fails; None if it could not be judged
MOST_WORK = 30_000  # for a trial larger than the counterexample
TILES = (8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Condition:
    text: str
    holds: Callable[[Case], bool]


@dataclass(frozen=True)
class Boundary:
    conditions: list[Condition]

    def holds(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    @property
    def texts(self) -> list[str]:
        return [condition.text for condition in self.conditions if condition.text]


class Survey:
    """Changes one field of `failing` at a time, among the values in `axes`."""

    def __init__(self, failing: Case, axes: Axes, verdict: Verdict, subject: Subject) -> None:
        self.failing, self.axes, self.verdict, self.subject = failing, axes, verdict, subject
        self.known: dict[Case, bool | None] = {failing: True}
        self.conditions: list[Condition] = []

    def fails(self, **changes: Any) -> bool | None:
        """A case passes only if its livelier variants do too: tiny cases often pass by luck."""
        case = self.failing.but(**changes)
        if not self.subject.takes(case) or case.work() > max(MOST_WORK, 3 * self.failing.work()):
            return None
        verdicts = []
        for variant in case.variants(self.axes):
            if variant not in self.known:
                self.known[variant] = self.verdict(variant) if self.subject.takes(variant) else None
            if self.known[variant]:
                return True
            verdicts.append(self.known[variant])
        return False if False in verdicts else None

    def boundary(self) -> Boundary:
        case = self.failing
        for field in fields(case):
            plain = field.name in (*case.ladders, "dtype", "seed", "trace")
            if not plain and getattr(case, field.name) != field.default:
                self.add(self.option(field.name, field.default))
        self.add(self.dtype())
        for text, holds, undone in case.relations():
            if self.fails(**undone) is False:
                self.add([Condition(text, holds)])
        for name in case.ladders:
            self.add(self.size(name))
        return Boundary(self.conditions)

    def add(self, conditions: Iterable[Condition]) -> None:
        self.conditions += list(conditions)

    def option(self, name: str, default: Any) -> Iterator[Condition]:
        values = self.axes.get(name, ())
        off = default if default in values else next(iter(values), None)
        if off not in values or off == getattr(self.failing, name) or self.fails(**{name: off}) is not False:
            return
        outcomes = {value: self.fails(**{name: value}) for value in values if value != off}
        failing = [getattr(self.failing, name), *(value for value, fails in outcomes.items() if fails)]
        failing = list(dict.fromkeys(failing))
        text = self.failing.describe(name, failing, every=False not in outcomes.values())
        if text is not None:
            yield Condition(text, lambda case: getattr(case, name) != off)

    def dtype(self) -> Iterator[Condition]:
        """A coarser dtype may pass only because its bound is wider, so it is no evidence."""
        outcomes = {dtype: self.fails(dtype=dtype) for dtype in self.axes.get("dtype", ())}
        roundoff = {dtype: precision_of(self.failing.but(dtype=dtype).torch_dtype).u for dtype in outcomes}
        failing = [dtype for dtype, fails in outcomes.items() if fails]
        coarsest = max((roundoff[dtype] for dtype in failing), default=0.0)
        right = [dtype for dtype, fails in outcomes.items() if fails is False and roundoff[dtype] < coarsest]
        if right:
            text = f"{' or '.join(failing)} (not {' or '.join(right)})"
            yield Condition(text, lambda case: case.dtype not in right)

    def size(self, name: str) -> Iterator[Condition]:
        own = getattr(self.failing, name)
        if own is None:
            return
        so_far = Boundary(list(self.conditions))

        def fails_at(size: int) -> bool | None:
            return self.fails(**{name: size}) if so_far.holds(self.failing.but(**{name: size})) else None

        ladder = [size for size in self.failing.ladders[name] if size is not None]
        # Below the counterexample the shrinker found nothing, so a few sizes there are enough.
        below = [size for size in ladder if size < own][-4:]
        above = [size for size in ladder if size > own]
        outcomes = {size: fails_at(size) for size in (*below, own, *above[: 9 if own > 7 else 3])}
        passing = [size for size, fails in outcomes.items() if fails is False]
        failing = [size for size, fails in outcomes.items() if fails]
        least, noun = min(failing), self.failing.noun(name)
        if own == 1 and len(failing) == 1 and len(passing) > 1:
            yield Condition(f"{noun} = 1", lambda case: case.size(name) == 1)
        if smaller := [size for size in passing if size < least]:
            most = max(smaller)
            while least - most > 1 and (fails := fails_at(middle := (least + most) // 2)) is not None:
                most, least = (most, middle) if fails else (middle, least)
            text = "" if self.failing.is_obvious(name, most) else f"{noun} > {most}"
            yield Condition(text, lambda case: case.size(name) > most)
        if later := [size for size in passing if size > least]:
            yield from periodic(name, noun, failing, later)


def periodic(name: str, noun: str, failing: list[int], passing: list[int]) -> Iterator[Condition]:
    """A rule about the remainder, if one agrees with every size tried."""
    rules: dict[str, Callable[[int], bool]] = {
        "not a multiple of": lambda remainder: remainder != 0,
        "a multiple of": lambda remainder: remainder == 0,
        "one more than a multiple of": lambda remainder: remainder == 1,
    }
    for words, rule in rules.items():
        for tile in reversed(TILES) if len(failing) > 1 else ():
            if all(rule(size % tile) for size in failing) and not any(rule(size % tile) for size in passing):
                yield remainder_condition(f"{noun} {words} {tile}", name, tile, rule)
                return


def remainder_condition(text: str, name: str, tile: int, rule: Callable[[int], bool]) -> Condition:
    return Condition(text, lambda case: rule(case.size(name) % tile))
