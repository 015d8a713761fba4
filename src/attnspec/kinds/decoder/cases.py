"""Recipes for the inputs of a decoder, whose vocabulary is its own."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES

SHORT = (2, 3, 5, 8, 16, 17, 33, 70, 130)
LONGEST = 2**20  # stands for the model's context limit, or the cap
LENGTHS = (*SHORT, 260, LONGEST)
MOST_STEPS = 40  # single steps in one split
EVERY_SPLIT_UP_TO = 5  # tokens


@dataclass(frozen=True)
class Inputs:
    """One call's tensors, each (B, L), in no model's particular terms."""

    tokens: Tensor
    real: Tensor | None = None  # False at padding
    positions: Tensor | None = None
    documents: Tensor | None = None
    targets: Tensor | None = None

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def __getitem__(self, index: Any) -> Self:
        return self.but(**{name: x[index] for name, x in vars(self).items() if x is not None})

    def is_real(self) -> Tensor:
        return torch.ones_like(self.tokens, dtype=torch.bool) if self.real is None else self.real

    def places(self) -> Tensor:
        return torch.arange(self.tokens.shape[1]).expand_as(self.tokens)


@dataclass(frozen=True, kw_only=True)
class DecoderCase(Case):
    kind: ClassVar[str] = "decoder"
    ladders: ClassVar[Axes] = {"batch": (1, 2, 3), "length": LENGTHS}

    batch: int = 1
    length: int = 2
    training: bool = False
    loss: bool = False  # whether targets are passed
    ignored: bool = False  # whether some of them are the label to ignore
    padding: str = ""  # "none" is a mask that hides nothing; then "left", "right" or "both"
    packed: bool = False
    # How the tokens are fed through the cache: "steps", "prefill", "chunks" or "every". Probes cut
    # once, before the "last" token or before the "rest" that follow the first.
    split: str = ""
    positions: bool = False  # whether they are passed even where the model could count them
    against: bool = False
    gradients: bool = False
    sites: bool = False  # the law looks inside
    beyond: bool = False  # the positions lie past its context, where some rotary schemes change

    def features(self) -> Features:
        cached, has_many_steps = bool(self.split), self.split == "steps" and self.length - 1 > MOST_STEPS
        asked = [
            ("against", self.against, "against"),
            ("gradients", self.gradients, "gradients"),
            ("sites", self.sites, "sites"),
            ("beyond", self.beyond, "beyond"),
            ("loss", self.loss, "loss"),
            ("cache", cached, "split"),
            (
                "prefill",
                self.split in ("prefill", "chunks", "every", "last") or has_many_steps,
                "split length",
            ),
            ("chunks", self.split in ("chunks", "every", "rest"), "split"),
            ("packing", self.packed, "packed"),
            ("batches", self.batch > 1, "batch"),
            ("cached_batches", cached and self.batch > 1, "batch"),
            ("padding", self.padding, "padding"),
            ("left_padding", self.padding in ("left", "both"), "padding"),
            ("right_padding", self.padding in ("right", "both"), "padding"),
            ("cached_padding", cached and self.padding, "padding"),
            ("ignored", self.ignored, "ignored"),
            ("positions", self.positions, "positions"),
            ("training", self.training, "training"),
        ]
        return super().features() | {name: tuple(causes.split()) for name, holds, causes in asked if holds}

    def work(self) -> int:
        return self.batch * self.length

    def within(self, work: int) -> Self:
        return self.but(batch=max(1, min(self.batch, work // self.length)))

    def draw(self, choices: Tensor, purpose: str) -> Tensor:
        picks = torch.randint(len(choices), (self.batch, self.length), generator=self.generator(purpose))
        return choices[picks]

    def real(self) -> Tensor:
        """Rows of unequal lengths. The first always has padding, and each keeps a token."""
        rng, real = self.random("padding"), torch.zeros(self.batch, self.length, dtype=torch.bool)
        for index, row in enumerate(real):
            pads = 0 if self.padding == "none" else rng.randrange(index == 0, self.length)
            left = {"left": pads, "right": 0}.get(self.padding, rng.randint(0, pads))
            row[left : left + self.length - pads] = True
        return real

    def documents(self) -> tuple[Tensor, Tensor]:
        """Two to four documents a row: each token's document, and its position in it."""
        rng, starts = self.random("documents"), torch.zeros(self.batch, self.length, dtype=torch.long)
        for row in starts:
            row[rng.choices(range(1, self.length), k=3)] = 1
        places = torch.arange(self.length)
        return 1 + starts.cumsum(1), places - (starts * places).cummax(1).values  # some models pad with 0

    def splits(self) -> list[list[int]]:
        """Ways to feed the tokens, each as the edges of its parts."""
        rng, inner = self.random("split"), range(1, self.length)
        if self.split == "every" and self.length <= EVERY_SPLIT_UP_TO:
            cuts = [list(some) for count in range(self.length) for some in combinations(inner, count)]
        elif self.split == "steps":
            cuts = [list(inner[-MOST_STEPS:])]
        elif self.split in ("last", "rest"):
            cuts = [[inner[-1] if self.split == "last" else 1]]
        elif self.split == "prefill":
            cuts = [list(inner[-rng.randint(1, 8) :])]
        else:
            cuts = [sorted({*rng.choices(inner, k=3), *rng.sample([self.length - 1], rng.randint(0, 1))})]
        return [[0, *inside, self.length] for inside in cuts]


SHAPES: dict[str, Any] = {"dtype": list(DTYPES), "batch": [1, 2, 3], "length": list(LENGTHS)}


def decoder_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `DecoderCase` or of `Space`."""
    return space(DecoderCase, SHAPES, **{"work": 600, "draws": 4} | choices)
