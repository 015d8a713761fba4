"""Turns a space into cases: first those that coverage forces, then those that Hypothesis draws."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations, islice, product
from typing import Any

from attnspec.core.cases import Case, Space
from attnspec.core.subject import Subject
from attnspec.search.fitting import fit
from attnspec.search.pace import affordable

Choice = tuple[str, Any]
QUICK_SHARE = 4  # a quick case may cost this much less, which trims its samples and heads
MOST_DRAWN = 5
# A subject's limits can undo a pair each time that it is tried.
TRIES_PER_PAIR = 2


def generate(space: Space, subject: Subject, name: str, part: int = 0) -> list[Case]:
    """The cases for one part of a law, cheapest first. They depend on the seed and the limits alone."""
    effort = subject.options.effort
    rng = random.Random(f"{subject.options.seed} {name}{part or ''}")
    space = narrowed(replace(space, work=space.work // QUICK_SHARE) if effort == "quick" else space, subject)
    if not all(space.axes.values()):
        return []
    cover = every_pair if space.pairs and effort != "quick" else every_value
    cases = list(cover(space, subject, rng))
    if effort != "quick":
        # Hypothesis favours the simplest values, so evenly spread cases make up the rest.
        spread = chain.from_iterable(every_value(space, subject, rng) for _ in range(space.draws))
        cases += drawn(space, subject, rng, min(space.draws, MOST_DRAWN))
        cases += islice(spread, max(0, space.draws - MOST_DRAWN))
    chosen = affordable(list(filter(None, cases)), space, subject)
    return sorted(dict.fromkeys(chosen), key=lambda case: case.work())


def narrowed(space: Space, subject: Subject) -> Space:
    """Leave out the values that the subject never takes."""
    anything = replace(space, needs=frozenset(), work=2**62)
    simplest = space.case(**{name: values[0] for name, values in space.axes.items()})
    simplest = fit(subject, simplest, anything) or simplest  # once, rather than for every value

    def survivors(name: str) -> tuple[Any, ...]:
        fitted = (fit(subject, simplest.but(**{name: v}), anything, keep=name) for v in space.axes[name])
        return tuple(dict.fromkeys(getattr(case, name) for case in fitted if case))

    return replace(space, axes={name: survivors(name) for name in space.axes})


def build(row: dict[str, Any], space: Space, subject: Subject, rng: random.Random) -> Case | None:
    spare = {name: rng.choice(space.axes[name]) for name in space.spare}
    return fit(subject, space.case(seed=rng.getrandbits(31)).but(**spare | row), space)


def covered(space: Space) -> dict[str, tuple[Any, ...]]:
    return {name: values for name, values in space.axes.items() if name not in space.spare}


def every_value(space: Space, subject: Subject, rng: random.Random) -> Iterator[Case | None]:
    axes = covered(space).items()
    missing = {name: rng.sample(values, len(values)) for name, values in axes}
    for _ in range(3 * max(map(len, missing.values()))):
        row = {name: missing[name][0] if missing[name] else rng.choice(values) for name, values in axes}
        yield (case := build(row, space, subject, rng))
        for name, left in missing.items():
            reached = case is not None and getattr(case, name) == row[name]
            left[:] = left[1:] + ([] if reached else left[:1])
        if not any(missing.values()):
            return


def every_pair(space: Space, subject: Subject, rng: random.Random) -> Iterator[Case | None]:
    """A greedy covering array: start from a missing pair, and add the values that cover most."""
    choices = {name: [(name, v) for v in values] for name, values in covered(space).items()}
    pairs = [pair for a, b in combinations(choices.values(), 2) for pair in product(a, b)]
    missing: dict[Choice, set[Choice]] = {choice: set() for axis in choices.values() for choice in axis}
    for a, b in pairs:
        missing[a].add(b)
        missing[b].add(a)
    tries: Counter[frozenset[Choice]] = Counter()
    rng.shuffle(pairs)
    for first, second in pairs * TRIES_PER_PAIR:
        if second not in missing[first]:
            continue
        chosen = {first, second}
        for name in rng.sample(list(choices), len(choices)):
            if name not in (first[0], second[0]):
                axis = rng.sample(choices[name], len(choices[name]))
                chosen.add(max(axis, key=lambda choice: len(missing[choice] & chosen)))
        yield (case := build(dict(chosen), space, subject, rng))
        reached = {(name, getattr(case, name)) for name in choices} if case else set()
        for choice in reached & missing.keys():
            missing[choice] -= reached
        for a, b in [(lost, other) for lost in chosen - reached for other in missing[lost] & chosen]:
            tries[pair := frozenset((a, b))] += 1
            if tries[pair] >= TRIES_PER_PAIR:
                missing[a].discard(b)
                missing[b].discard(a)


def drawn(space: Space, subject: Subject, rng: random.Random, count: int) -> list[Case | None]:
    if not count:
        return []
    from attnspec.search.drawing import draw  # a quick audit that passes never needs Hypothesis

    rows = draw(space.axes, count, rng.getrandbits(64))
    return [build(row, space, subject, rng) for row in rows]
