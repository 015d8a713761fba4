"""Multi-head attention in float64, with the bound derived in `spec/mha.md`."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from attnspec.attention.bounds import Expected
from attnspec.attention.inputs import Inputs
from attnspec.attention.subject import CHOICES
from attnspec.core.compare import Bounded
from attnspec.core.precision import Precision, precision_of
from attnspec.core.subject import Conventions


class Weights(NamedTuple):
    """Four (E, E) matrices, each applied as x @ w."""

    q: Tensor
    k: Tensor
    v: Tensor
    o: Tensor


def projected(x: Bounded, matrix: Tensor, p: Precision) -> Bounded:
    width, size = len(matrix), matrix.double().abs()
    rounding = (2 * p.u + width * p.u_sum) * (x.value.abs() + x.bound)
    return Bounded(x.value @ matrix.double(), (x.bound + rounding) @ size + p.tiny + width * p.tiny_sum)


class AfterProjection(Expected):
    """Attention whose q, k and v already carry errors."""

    def __init__(self, q: Bounded, k: Bounded, v: Bounded, causal: bool, precision: Precision) -> None:
        super().__init__(Inputs(q=q.value, k=k.value, v=v.value, causal=causal), Conventions(CHOICES))
        self.q, self.k, self.v, self.precision = q, k, v, precision

    @cached_property
    def capped_error(self) -> Tensor:
        q, k = self.q, self.k
        inherited = q.bound @ (k.value.abs() + k.bound).mT + q.value.abs() @ k.bound.mT
        return super().capped_error + self.inputs.effective_scale * inherited

    @cached_property
    def output(self) -> Bounded:
        own, envelope = super().output, self.exact.weights + self.forward_weight_error
        return Bounded(own.value, own.bound + envelope @ self.v.bound)


def multi_head(x: Tensor, weights: Weights, heads: int, causal: bool) -> Bounded:
    """The output for tokens x, (B, L, E), from three separate projections."""
    precision, tokens = precision_of(x.dtype), Bounded(x.double(), torch.zeros_like(x).double())
    q, k, v = (
        projected(tokens, matrix, precision).map(lambda t: torch.stack(t.chunk(heads, -1), 1))
        for matrix in (weights.q, weights.k, weights.v)
    )
    joined = AfterProjection(q, k, v, causal, precision).output.map(lambda t: torch.cat(t.unbind(1), -1))
    return projected(joined, weights.o, precision)
