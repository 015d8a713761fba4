"""Recipes for the tokens of a decoder, whose vocabulary is its own."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES

LENGTHS = (2, 3, 5, 8, 16, 17, 32, 33, 70, 130)


@dataclass(frozen=True, kw_only=True)
class DecoderCase(Case):
    kind: ClassVar[str] = "decoder"
    ladders: ClassVar[Axes] = {"batch": (1, 2, 3), "length": LENGTHS}

    batch: int = 1
    length: int = 2
    loss: bool = False  # whether targets are passed

    def features(self) -> Features:
        return super().features() | ({"loss": ("loss",)} if self.loss else {})

    def work(self) -> int:
        return self.batch * self.length**2

    def tokens(self, vocabulary: int, purpose: str = "tokens") -> Tensor:
        return torch.randint(vocabulary, (self.batch, self.length), generator=self.generator(purpose))

    def rewritten(self, vocabulary: int, positions: slice) -> Tensor:
        """The tokens, with a different one at each of `positions`."""
        tokens = self.tokens(vocabulary)
        tokens[:, positions] += 1 + self.tokens(vocabulary - 1, "rewrite")[:, positions]
        return tokens % vocabulary


SHAPES: dict[str, Any] = {
    "dtype": list(DTYPES),
    "batch": [1, 2, 3],
    "length": list(LENGTHS),
    "loss": [False, True],
}


def decoder_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `DecoderCase` or of `Space`."""
    return space(DecoderCase, SHAPES, **choices)
