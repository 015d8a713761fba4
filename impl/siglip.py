"""The SigLIP loss (Algorithm 1 of arXiv 2303.15343): ask of each pair, match or not?"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F


def summed_terms(x: Tensor, y: Tensor, t: Tensor, bias: Tensor, offset: int = 0) -> Tensor:
    """Σᵢⱼ softplus(−zᵢⱼ·logitᵢⱼ) over a block of unit rows in which x[i] matches y[i + offset]."""
    logits = t * (x @ y.T) + bias
    rows, columns = (torch.arange(size, device=x.device) for size in logits.shape)
    matches = rows[:, None] + offset == columns
    return -F.logsigmoid(logits.where(matches, -logits)).sum()


def blocks(n: int, size: int) -> Iterator[tuple[slice, slice, int]]:
    """The rows, the columns and the offset of each block. The last on each side may be short."""
    for i, j in product(range(0, n, size), repeat=2):
        yield slice(i, i + size), slice(j, j + size), i - j


class ChunkedSum(torch.autograd.Function):
    """`summed_terms` with one block in memory: the backward pass computes each block again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, t: Tensor, bias: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(x, y, t, bias)
        ctx.size = size
        total = x.new_zeros(())
        for rows, columns, offset in blocks(len(x), size):
            total += summed_terms(x[rows], y[columns], t, bias, offset)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        for rows, columns, offset in blocks(len(inputs[0]), ctx.size):
            places: tuple[Any, ...] = (rows, columns, ..., ...)
            x, y, t, bias = (a[at].detach().requires_grad_() for a, at in zip(inputs, places, strict=True))
            with torch.enable_grad():
                gradients = torch.autograd.grad(summed_terms(x, y, t, bias, offset), (x, y, t, bias))
            for total, at, gradient in zip(totals, places, gradients, strict=True):
                total[at] += upstream * gradient
        return *totals, None


class SigLIPLoss(nn.Module):
    """(1/n) Σᵢⱼ softplus(−zᵢⱼ (t·cos(xᵢ, yⱼ) + b)), where z is +1 on the diagonal and −1 elsewhere."""

    # Nearly every pair is a mismatch, and a bias of -10 says so from the first step. From 0 and 0 the
    # quickest way down is to point the two towers apart, matches included.
    def __init__(
        self, log_temperature: float = math.log(10), bias: float = -10.0, chunk_size: int | None = None
    ) -> None:
        super().__init__()
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"chunk_size must be positive or None, not {chunk_size}")
        self.chunk_size = chunk_size  # None holds all n² pairs at once
        self.log_temperature = nn.Parameter(torch.tensor(float(log_temperature)))  # keeps t positive
        self.bias = nn.Parameter(torch.tensor(float(bias)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the loss, in float32 or better, of embeddings (n, D) in which x[i] matches y[i]."""
        if x.ndim != 2 or x.shape != y.shape:
            raise ValueError(f"x and y must both be (n, D), not {tuple(x.shape)} and {tuple(y.shape)}")
        n = len(x)
        dtype = torch.promote_types(x.dtype, torch.float32)  # a sum of n² terms overflows float16

        x, y = F.normalize(x.to(dtype), dim=-1), F.normalize(y.to(dtype), dim=-1)
        t, bias = self.log_temperature.to(dtype).exp(), self.bias.to(dtype)
        if self.chunk_size is None:
            return summed_terms(x, y, t, bias) / n
        total: Tensor = ChunkedSum.apply(x, y, t, bias, self.chunk_size)  # type: ignore[no-untyped-call]
        return total / n
