"""Recipes for the tokens, masks and weights of a multi-head module, whose widths are its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES
from attnspec.kinds.decoder.cases import DecoderCase

LENGTHS = (1, 2, 3, 5, 8, 17, 33, 70, 130, 260)
LONGEST_TRIED = 1024  # a module gets more tokens than this only if it takes no fewer
SWITCHES = (
    "positions",
    "formula",
    "backward",
    "training",
    "weights",
    "sites",
)  # each is a feature of that name
WAYS_TO_FEED = ("prefill", "chunks", "cached_batches", "cached_padding")  # features, each of a cache


@dataclass(frozen=True, kw_only=True)
class Scene:
    """One call of a module, in the specification's own layout."""

    x: Tensor  # (B, L, E)
    sources: tuple[Tensor, ...] = ()  # (B, S, ·): one context, or what keys and values are made from
    mask: Tensor | None = None  # (B or 1, 1, L, S) bool; True is visible
    bias: Tensor | None = None  # (1, 1, L, S), finite
    padding: Tensor | None = None  # (B, S) bool; True is a real key
    causal: bool = False
    positions: Tensor | None = None  # (L,); None counts from 0
    # For the arguments that keep an example's values:
    sample: int = 0  # the example's sample that goes with the first of these
    negated: bool = False

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same call on other tokens."""
        return self.but(x=change(self.x), sources=tuple(map(change, self.sources)))

    @property
    def tokens(self) -> dict[str, Tensor]:
        return {"x": self.x} | {f"source {n}": source for n, source in enumerate(self.sources)}


@dataclass(frozen=True, kw_only=True)
class MhaCase(Case):
    kind: ClassVar[str] = "mha"
    ladders: ClassVar[Axes] = {"batch": (1, 2, 3), "length": LENGTHS}

    batch: int = 1
    length: int = 3
    context: int | None = None  # the length of a second sequence
    causal: bool = False
    mask: str | None = None  # "shared" by the batch, one for "each" sample, or a finite "bias"
    padding: str | None = None  # at the "right", or "scattered"
    matrices: str = "selecting"  # or "dense"
    positions: bool = False  # that skip some, in place of 0, 1, 2, ...
    split: str = ""  # how the tokens are fed through the cache, as for a decoder
    # What the law will ask for, so that it runs only on modules that have it.
    formula: bool = False
    backward: bool = False
    training: bool = False
    weights: bool = False
    sites: bool = False

    def features(self) -> Features:
        masks = {"shared": "mask", "each": "sample_mask", "bias": "bias"}
        asked: dict[object, str] = {
            "causal" if self.causal else "non_causal": "causal",
            "context" if self.context else "self": "context",
            self.context not in (None, self.length) and "other_length": "context",
            self.mask and masks[self.mask]: "mask",
            self.padding and "padding": "padding",
            **{name: name for name in SWITCHES if getattr(self, name)},
        }
        own = {str(feature): (name,) for feature, name in asked.items() if feature}
        return super().features() | own | self.features_of_the_cache()

    def as_a_decoders(self) -> DecoderCase:
        padding = self.padding or ""
        return DecoderCase(
            seed=self.seed, batch=self.batch, length=self.length, split=self.split, padding=padding
        )

    def features_of_the_cache(self) -> Features:
        features = self.as_a_decoders().features() if self.split else {}
        return {name: causes for name, causes in features.items() if name in ("cache", *WAYS_TO_FEED)}

    def splits(self) -> list[list[int]]:
        """Ways to feed the tokens, each as the edges of its parts."""
        return self.as_a_decoders().splits()

    def work(self) -> int:
        """A module that takes only a great many tokens must still get its cases."""
        queries = min(self.length, LONGEST_TRIED)
        return self.batch * queries * max(queries, min(self.context or 0, LONGEST_TRIED))

    def normal(self, purpose: str, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator(purpose)).to(self.torch_dtype)

    def masks(self, keys: int) -> dict[str, Tensor]:
        """Every query keeps its first key and its own, so that masks and padding empty no row."""
        query, key = torch.arange(self.length)[:, None], torch.arange(keys)
        found = {}
        if self.mask == "bias":
            found["bias"] = self.normal("bias", 1, 1, self.length, keys)
        elif self.mask:
            drawn = self.normal("mask", self.batch if self.mask == "each" else 1, 1, self.length, keys)
            found["mask"] = (drawn > 0) | (key == 0) | (key == query)
        if self.padding == "right":
            lengths = torch.randint(1, max(2, keys), (self.batch, 1), generator=self.generator("padding"))
            found["padding"] = key < lengths
        elif self.padding:
            found["padding"] = (self.normal("padding", self.batch, keys) > 0) | (key == 0)
        return found

    def skipping(self, longest: int) -> Tensor:
        """Rising positions with at least one gap, if a table of the `longest` length has room for it."""
        spare = max(0, min(self.length, longest - self.length))
        shifts = torch.randint(spare + 1, (self.length,), generator=self.generator("positions")).sort().values
        shifts[0], shifts[-1] = 0, spare
        return torch.arange(self.length) + shifts

    def matrix(self, name: str, inputs: int, outputs: int) -> Tensor:
        """Scores get a spread of about 1: the usual initial weights leave attention almost uniform."""
        dense = self.normal(name, inputs, outputs)
        if self.matrices == "dense":
            return dense.div(inputs**0.5)
        # Each sum has one term, so the bound stays tight at any width.
        chosen = torch.randperm(max(inputs, outputs), generator=self.generator(name))[:outputs] % inputs
        return dense.sign() * (torch.arange(inputs)[:, None] == chosen)


SHAPES: dict[str, Any] = {
    "dtype": list(DTYPES),
    "batch": [1, 2, 3],
    "length": list(LENGTHS[:-2]),
    "context": [None, 3, 7],
    "causal": [False, True],
    "mask": [None, "shared", "each"],
    "padding": [None, "right", "scattered"],
    "matrices": ["selecting", "dense"],
    "positions": [False, True],
}


def mha_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `MhaCase` or of `Space`."""
    return space(MhaCase, SHAPES, **choices)
