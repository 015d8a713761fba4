"""Measures where a fault begins: the conditions of a failing case, each of which it cannot do without."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import cycle, islice
from typing import Any

from attnspec.core.cases import Axes, Case
from attnspec.core.precision import precision_of
from attnspec.core.subject import Subject
from attnspec.diagnose.diagnoser import ample_sizes, diagnoser_for

Verdict = Callable[[Case], bool | None]  # whether a case fails; None if it could not be judged
MOST_WORK = 30_000  # for a trial larger than the counterexample
FRESH, FRESH_WORK = 40, 6_000  # of the cases that try to refute each condition
BUDGET = 10**7  # the work that one step of the survey may spend, where the counterexample is large
RESEEDS = 4
FEW = 4  # when more sizes of an option fail, those that pass are likely too large to have an effect
SMALL = 20  # sizes up to this keep those cases cheap
TILES = (8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Condition:
    text: str
    holds: Callable[[Case], bool]
    field: str = ""  # the one that it is about
    weaker: "Condition | None" = None  # what is left of it if it proves too narrow


@dataclass(frozen=True)
class Boundary:
    conditions: list[Condition]

    def holds(self, case: Case) -> bool:
        return all(condition.holds(case) for condition in self.conditions)

    @property
    def fields(self) -> set[str]:
        return {condition.field for condition in self.conditions}

    def around(self, cases: list[Case]) -> "Boundary":
        """What is left of it once these cases are known to have the same fault."""
        return Boundary([condition for condition in self.conditions if all(map(condition.holds, cases))])

    @property
    def texts(self) -> list[str]:
        return [condition.text for condition in self.conditions]


class Survey:
    """Changes one field of `failing` at a time, among the values in `axes`."""

    def __init__(self, failing: Case, axes: Axes, verdict: Verdict, subject: Subject) -> None:
        self.failing, self.axes, self.verdict, self.subject = failing, axes, verdict, subject
        self.guide = diagnoser_for(subject)
        self.known: dict[Case, bool | None] = {failing: True}
        self.conditions: list[Condition] = []
        self.most_work = max(MOST_WORK, min(3 * failing.work(), BUDGET // 2), failing.work())

    def fails(self, **changes: Any) -> bool | None:
        """A case passes only if its livelier variants do too: tiny cases often pass by luck."""
        case = self.failing.but(**changes)
        if not self.subject.takes(case) or case.work() > self.most_work:
            return None
        verdicts = []
        for variant in self.guide.variants(case, self.axes)[: max(1, BUDGET // 10 // case.work())]:
            if variant not in self.known:
                self.known[variant] = self.verdict(variant) if self.subject.takes(variant) else None
            if self.known[variant]:
                return True
            verdicts.append(self.known[variant])
        return False if False in verdicts else None

    def boundary(self) -> Boundary:
        sized = self.subject.pace != "compiled"  # each size would cost a compilation
        untied = (
            case
            for case in self.guide.untied(self.failing)
            if self.subject.takes(case) and self.verdict(case)
        )
        case = self.failing = next(untied, self.failing)
        for field in fields(case):
            plain = field.name in (*case.ladders, "dtype", "seed", "trace")
            if not plain and getattr(case, field.name) != field.default:
                self.add(self.option(field.name, field.default))
        self.add(self.dtype())
        # Where only lucky values fail, another shape that passes proves nothing.
        steady = sum(bool(self.verdict(case.but(seed=case.seed + n))) for n in range(1, RESEEDS + 1)) > 1
        for text, holds, undone in self.guide.relations(case) if steady and sized else ():
            if self.fails(**undone) is False:
                self.add([Condition(text, holds, next(iter(undone)))])
        for name in case.ladders if sized else ():
            self.add(self.size(name))
        # A tiny case needs much that the fault does not, so each condition must survive other cases.
        self.conditions = [condition for condition in self.conditions if condition.text]
        for condition in list(self.conditions):
            place = self.conditions.index(condition)
            del self.conditions[place]
            wider = (
                Condition(*reading, condition.field) for reading in self.guide.wider(case, condition.field)
            )
            readings = filter(None, (condition, condition.weaker, *wider))
            told = Boundary(self.conditions).texts
            standing = (one for one in readings if one.text not in told and not self.refuted(one))
            self.conditions[place:place] = islice(standing, 1)
        return Boundary(self.conditions)

    def refuted(self, condition: Condition) -> bool:
        return any(
            self.verdict(case) and not self.is_another_fault(case) for case in self.fresh_without(condition)
        )

    def is_another_fault(self, case: Case) -> bool:
        """It is one if it also fails without the options that this fault needs."""
        options = {c.field for c in self.conditions} - {*case.ladders, "dtype", ""}
        bare = case.but(**{name: getattr(type(case), name) for name in options})
        return bare != case and self.subject.takes(bare) and bool(self.verdict(bare))

    def fresh_without(self, condition: Condition) -> Iterator[Case]:
        """Cases that meet every condition but this one, with about half of their fields drawn anew."""
        rng, others = self.failing.random(condition.text), Boundary(self.conditions)
        affordable = max(FRESH_WORK, 2 * self.failing.work())

        def changed(case: Case, name: str, value: Any) -> Case | None:
            case = self.subject.adapt(case.but(**{name: value}))
            fits = case.work() <= affordable and not condition.holds(case) and others.holds(case)
            return case if fits and self.subject.takes(case) else None

        values = self.axes.get(condition.field, ())
        starts = [case for value in values if (case := changed(self.failing, condition.field, value))]
        for case in starts[:1]:
            for name, size in ample_sizes(self.subject, case).items():
                case = changed(case, name, size) or case
            substitutes = [
                other for other in self.guide.substitutes(condition.field) if other[0] in self.axes
            ]
            yield from filter(None, (changed(case, *other) for other in substitutes))
        count = max(2, min(FRESH, BUDGET // affordable))
        for seed, case in zip(range(count), cycle(rng.sample(starts, len(starts))), strict=False):
            # Every other case keeps the options, which a fault that needs several would otherwise lose.
            axes = [axis for axis in self.axes.items() if seed % 2 or axis[0] in case.ladders]
            for name, values in rng.sample(axes, len(axes) // 2):
                if name in case.ladders:  # small sizes are cheap, and the likeliest to have been overlooked
                    values = tuple(size for size in values if (size or 0) <= SMALL) or values
                case = changed(case, name, rng.choice(values)) or case
            yield case.but(seed=seed)

    def add(self, conditions: Iterable[Condition]) -> None:
        self.conditions += list(conditions)

    def option(self, name: str, default: Any) -> Iterator[Condition]:
        values = self.axes.get(name, ())
        off = default if default in values else next(iter(values), None)
        if off not in values or off == getattr(self.failing, name) or self.fails(**{name: off}) is not False:
            return
        outcomes = {value: self.fails(**{name: value}) for value in values if value != off}
        for value in [value for value, fails in outcomes.items() if fails is False]:
            ample = self.failing.but(**ample_sizes(self.subject, self.failing) | {name: value})
            outcomes[value] = bool(self.subject.takes(ample) and self.verdict(ample))
        failing = [getattr(self.failing, name), *(value for value, fails in outcomes.items() if fails)]
        failing = list(dict.fromkeys(failing))
        passing = [off, *(value for value, fails in outcomes.items() if fails is False)]
        some, every = (self.guide.describe(name, failing, every) for every in (False, True))
        used = Condition(every, lambda case: self.guide.uses(case, name, off), name) if every else None
        telling = len(failing) <= FEW or isinstance(failing[0], str)
        if some and (not used or (telling and len(passing) > max(1, len(failing) / 2))):
            yield Condition(some, lambda case: getattr(case, name) not in passing, name, used)
        elif used:
            yield used

    def dtype(self) -> Iterator[Condition]:
        """A coarser dtype may pass only because its bound is wider, so it is no evidence."""
        outcomes = {dtype: self.fails(dtype=dtype) for dtype in self.axes.get("dtype", ())}
        roundoff = {dtype: precision_of(self.failing.but(dtype=dtype).torch_dtype).u for dtype in outcomes}
        failing = [dtype for dtype, fails in outcomes.items() if fails]
        coarsest = max((roundoff[dtype] for dtype in failing), default=0.0)
        right = [dtype for dtype, fails in outcomes.items() if fails is False and roundoff[dtype] < coarsest]
        judged = [dtype for dtype, fails in outcomes.items() if fails is not None]
        # float16 is spared the most extreme values, so it is no evidence where the finest dtype fails.
        if right and min(judged, key=roundoff.__getitem__) in right:
            text = f"{' or '.join(failing)} (not {' or '.join(right)})"
            yield Condition(text, lambda case: case.dtype not in right, "dtype")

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
        least, noun = min(failing), self.guide.noun(name)
        if own == 1 and len(failing) == 1 and len(passing) > 2:
            yield Condition(f"{noun} = 1", lambda case: case.size(name) == 1, name)
        if smaller := [size for size in passing if size < least]:
            most = max(smaller)
            while least - most > 1 and (fails := fails_at(middle := (least + most) // 2)) is not None:
                most, least = (most, middle) if fails else (middle, least)
            if most > 16 and most % 16 < 8:  # just past a tile, cases pass by luck, so claim less
                most -= most % 16
            text = "" if self.guide.is_obvious(self.failing, name, most) else f"{noun} > {most}"
            yield Condition(text, lambda case: case.size(name) > most, name)
        if later := [size for size in passing if size > least]:
            # The ladder skips most multiples of a tile, and they tell one tile from another.
            outcomes |= {size: fails_at(size) for tile in TILES if (size := later[0] + tile) < 2 * later[0]}
            outcomes = {
                size: fails for size, fails in outcomes.items() if size >= least and fails is not None
            }
            failing, passing = ([n for n in outcomes if outcomes[n] is fails] for fails in (True, False))
            yield from periodic(name, noun, failing, passing)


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
    return Condition(text, lambda case: rule(case.size(name) % tile), name)
