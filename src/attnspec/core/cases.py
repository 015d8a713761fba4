"""A case is a small serialisable recipe; a space is the set of recipes that a law wants."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import torch

from attnspec.core.laws import EVERY_KIND
from attnspec.core.options import require_one_of

Axes = Mapping[str, tuple[Any, ...]]
Features = dict[str, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Case:
    kind: ClassVar[str] = EVERY_KIND
    # Sizes shrink along these, whichever values the law's space generates.
    ladders: ClassVar[Axes] = {}
    value_fields: ClassVar[tuple[str, ...]] = ()  # they choose the numbers in the tensors, and nothing else

    dtype: str = "float32"
    seed: int = 0
    trace: str | None = None  # the id of a golden trace that supplies the values

    def features(self) -> Features:
        """What this case asks of a subject, each with the fields that cause it.

        When a subject refuses two features together, the later one gives way.
        """
        return {self.dtype: ("dtype",)}

    @property
    def looks_inside(self) -> bool:
        """Whether its law reads the subject's operations, and not its results."""
        return "sites" in self.features()

    def work(self) -> int:
        """A rough count of the elements computed, to order cases and to cap their cost."""
        return 1

    def within(self, work: int) -> Self:
        """The nearest case that costs no more than `work`."""
        return self

    def but(self, **changes: Any) -> Self:
        """`dataclasses.replace`, which would take a tenth of an audit, without its call of `__init__`."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
        if len(vars(other)) > len(vars(self)):
            raise TypeError(f"{type(self).__name__} has no field {(changes.keys() - vars(self)).pop()!r}")
        return other

    def shared_shapes(self) -> list[dict[str, Any]]:
        """The few sizes, each with a dtype, that a subject gets if it compiles for each."""
        return [{"dtype": self.dtype}]

    def with_values_of(self, other: Self) -> Self:
        """The same form of call. A tensor that either case lacks is left as it is."""
        both = (name for name in self.value_fields if None not in (getattr(self, name), getattr(other, name)))
        return self.but(seed=other.seed, **{name: getattr(other, name) for name in both})

    def random(self, purpose: str) -> random.Random:
        """Choices that follow from the recipe alone, whatever the subject does to global generators."""
        return random.Random(f"{self.seed} {purpose}")

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.random(purpose).getrandbits(32))

    def permutation(self, size: int) -> torch.Tensor:
        """A permutation that moves something whenever it can."""
        order = torch.randperm(size, generator=self.generator("permutation"))
        return order.roll(1) if order.equal(torch.arange(size)) else order

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    def recipe(self) -> dict[str, Any]:
        """The fields that differ from their defaults, and the dtype."""
        changed = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        return {"dtype": self.dtype} | changed

    @classmethod
    def from_recipe(cls, recipe: Mapping[str, Any]) -> Self:
        """JSON turns tuples into lists, so they are turned back."""
        given: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in recipe.items()}
        return cls(**given)

    def size(self, name: str) -> int:
        size: int = getattr(self, name)
        return size


@dataclass(frozen=True)
class Space:
    """For each field, the values to try, simplest first."""

    case: type[Case]
    axes: Axes
    needs: frozenset[str] = field(default_factory=frozenset)  # features that every case must have
    pairs: bool = False  # reach every pair of values, not just every value
    draws: int = 10  # random cases on top of those
    work: int = 60_000  # what one case may cost
    spare: tuple[str, ...] = ()  # axes whose values are picked at random, with no promise of coverage
    deep_only: bool = False  # so costly that only a deep audit runs it, and only once


THE_CONTRACT = Space(Case, {})  # for a law of every kind, which gets the contract in place of a case


def space(case: type[Case], defaults: Mapping[str, Any], **choices: Any) -> Space:
    """Build a space from keywords: a list is an axis's values, anything else its only value."""
    needs = frozenset(choices.pop("needs", "").split())
    plan = {
        name: choices.pop(name)
        for name in ("pairs", "draws", "work", "spare", "deep_only")
        if name in choices
    }
    for name in choices:
        require_one_of(f"field of {case.__name__}", name, [f.name for f in fields(case)])
    axes = {
        name: tuple(values) if isinstance(values, list) else (values,)
        for name, values in {**defaults, **choices}.items()
    }
    return Space(case, axes, needs, **plan)
