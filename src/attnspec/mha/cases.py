"""Recipes for the tokens and the weights of a multi-head module, whose width is its own."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES
from attnspec.mha.oracle import Weights

LENGTHS = (1, 2, 3, 5, 8, 17, 33, 70)


@dataclass(frozen=True, kw_only=True)
class MhaCase(Case):
    kind: ClassVar[str] = "mha"
    ladders: ClassVar[Axes] = {"batch": (1, 2, 3), "length": LENGTHS}

    batch: int = 1
    length: int = 3
    causal: bool = False
    matrices: str = "selecting"  # or "dense"

    def features(self) -> Features:
        return super().features() | {"causal" if self.causal else "non_causal": ("causal",)}

    def work(self) -> int:
        return self.batch * self.length**2

    def tokens(self, width: int) -> Tensor:
        shape = (self.batch, self.length, width)
        return torch.randn(shape, generator=self.generator("tokens")).to(self.torch_dtype)

    def weights(self, width: int) -> Weights:
        """Scores get a spread of about 1: the usual initial weights leave attention almost uniform."""
        return Weights(*(self.matrix(width, name).to(self.torch_dtype) for name in Weights._fields))

    def matrix(self, width: int, name: str) -> Tensor:
        generator = self.generator(name)
        dense = torch.randn(width, width, generator=generator)
        if self.matrices == "dense":
            return dense.div(width**0.5)
        # A signed permutation: each sum has one term, so the bound stays tight in any dtype.
        return dense[0].sign().diag()[torch.randperm(width, generator=generator)]


SHAPES: dict[str, Any] = {
    "dtype": list(DTYPES),
    "batch": [1, 2, 3],
    "length": list(LENGTHS),
    "causal": [False, True],
    "matrices": ["selecting", "dense"],
}


def mha_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `MhaCase` or of `Space`."""
    return space(MhaCase, SHAPES, **choices)
