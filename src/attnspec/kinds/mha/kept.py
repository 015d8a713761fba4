"""Arguments that keep an example's values, and the sizes in them that follow those of the tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor

from attnspec.inside.arguments import Place, copied, cycled, is_float, leaves, rebuilt
from attnspec.kinds.mha.cases import Scene
from attnspec.kinds.mha.layouts import Grid

MOST_PREFIX = 8  # tokens before a grid: a class token, and some registers
HIDING = -100  # Swin's stand-in for -inf, and the mildest in use
MOST_CHOICES = 32  # of followers, each of which costs a call for each size


@dataclass(frozen=True)
class Follower:
    place: Place
    axis: int | None  # None for an integer
    follows: str | int  # "batch", "length", or a side of the grid
    less: int = 0  # a table may leave out the tokens before the grid, or hold more


Size = tuple[Place, int | None, int]  # an integer or an axis, with its value in the example
Link = tuple[Follower, ...]  # those that follow together or not at all


@dataclass
class Kept:
    """It holds no values, since each worker makes the example for itself."""

    names: list[str] = field(default_factory=list)
    main: str = ""  # the argument that the tokens replace
    followers: list[Follower] = field(default_factory=list)

    def arguments(self, example: Mapping[str, Any], scene: Scene, grid: Grid, x: Tensor) -> dict[str, Any]:
        """`x` are the scene's tokens as the module takes them."""
        main = example[self.main]
        sizes: dict[str | int, int] = {"batch": len(scene.x), "length": scene.x.shape[1]}
        sizes.update(enumerate(grid))

        def fitted(place: Place, value: Any) -> Any:
            if value is main:
                return x
            for one in (one for one in self.followers if one.place == place):
                size, start = max(sizes[one.follows] - one.less, 0), scene.sample * (one.follows == "batch")
                value = size if one.axis is None else cycled(value, one.axis, size, start)
            value = copied(value)
            if is_float(value) and value.dtype == main.dtype:
                value = (-value if scene.negated and may_be_keys(value) else value).to(x.dtype)
            return value

        return {name: rebuilt(example[name], fitted, (name,)) for name in self.names}

    def values(self, example: Mapping[str, Any]) -> list[tuple[Place, Any]]:
        """All but the tokens, which an example may pass again as keys and values."""
        found = leaves({name: example[name] for name in self.names})
        return [(place, value) for place, value in found if value is not example[self.main]]

    def cannot_grow(self, example: Mapping[str, Any]) -> bool:
        """Going round would give a mask or a rotary table a pattern that the example never had."""
        values = dict(self.values(example))
        places = [one.place for one in self.followers if one.axis is not None and one.follows == "length"]
        return any(places.count(place) > 1 or is_bounded(values[place]) for place in places)


def is_bounded(value: Tensor) -> bool:
    """As flags, cosines and sines are."""
    return value.dtype == torch.bool or value.is_complex() or bool((value.abs() <= 1).all())


def may_be_keys(value: Any) -> bool:
    """Several vectors for each sample, unlike the embedding of a time step."""
    return is_float(value) and math.prod(value.shape[1:-1]) > 1


def may_be_a_mask(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_complex() or not value.ndim:
        return False
    return not is_float(value) or len(torch.unique(value)) <= 2 or bool((value <= HIDING).any())


def grid_among(values: Sequence[tuple[Place, Any]], length: int) -> Grid | None:
    """Integers, such as H and W, that say how a sequence of `length` tokens fills a grid."""
    numbers = [value for _, value in values if type(value) is int and value > 0]
    runs = [tuple(numbers[at : at + rank]) for rank in (3, 2) for at in range(len(numbers) - rank + 1)]
    runs = [run for run in runs if sum(side > 1 for side in run) > 1]
    for grids in (runs, [(side, side) for side in numbers if side > 1]):
        if fitting := [grid for grid in grids if 0 <= length - math.prod(grid) <= MOST_PREFIX]:
            return max(fitting, key=math.prod)
    return None


def links_to_length(values: Sequence[tuple[Place, Any]], length: int, grid: Grid) -> Iterator[Link]:
    """Whatever has the size of the sequence or of its grid, perhaps by chance. The likeliest come first."""
    numbers: list[Size] = [(place, None, value) for place, value in values if type(value) is int]
    tensors: list[list[Size]] = [
        [(place, axis, size) for axis, size in enumerate(value.shape)]
        for place, value in values
        if isinstance(value, Tensor)
    ]
    sides_are_given = False
    for sizes in (numbers, *tensors) if len(grid) > 1 else ():
        for at in range(len(sizes) - len(grid) + 1):
            run = sizes[at : at + len(grid)]
            if tuple(size for *_, size in run) == grid:
                sides_are_given |= sizes is numbers
                yield tuple(Follower(place, axis, side) for side, (place, axis, _) in enumerate(run))
    # One table may cover two streams.
    streams = dict.fromkeys(-value.shape[1] for _, value in values if may_be_keys(value))
    for less in (*range(min(MOST_PREFIX + 1, (length + 1) // 2)), *streams):
        for place, axis, size in chain(numbers * (less == 0), *tensors):
            if size == length - less:
                yield (Follower(place, axis, "length", less),)
    for place, _, size in numbers if len(grid) > 1 and not sides_are_given else ():
        if size in grid:
            yield (Follower(place, None, grid.index(size)),)


def followers_of_the_batch(
    values: Sequence[tuple[Place, Any]], batch: int, axes: Sequence[int], beside: Sequence[Follower]
) -> list[list[Follower]]:
    """The fewest first: a tensor that suits another batch as it is holds nothing for each sample."""
    counts = [place for place, value in values if type(value) is int and value == batch]
    named = [Follower(place, None, "batch") for place in counts if "batch" in place[0].lower()]
    links = [
        (Follower(place, axis, "batch"),)
        for place, value in values
        for axis in axes
        if isinstance(value, Tensor) and value.shape[axis : axis + 1] == (batch,)
    ]
    return choices(links, [*(one for one in beside if one.follows != "batch"), *named])[::-1]


def choices(links: Sequence[Link], beside: Sequence[Follower] = ()) -> list[list[Follower]]:
    """Sets of followers in which no size follows two things: the largest first, and the empty one last."""
    sets = chain.from_iterable(combinations(links, count) for count in range(len(links), 0, -1))
    chosen = ([*beside, *chain(*links)] for links in islice(sets, MOST_CHOICES**2))
    sound = (each for each in chosen if len({(one.place, one.axis) for one in each}) == len(each))
    return [*islice(sound, MOST_CHOICES), list(beside)]
