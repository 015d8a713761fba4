"""Cross-entropy in float64, with the bound derived in `spec/decoder.md`."""

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, as_float64
from attnspec.core.precision import EXP_ROUNDOFFS, precision_of


def row_losses(logits: Tensor, targets: Tensor, dtype: torch.dtype) -> Bounded:
    """The loss of each position, for logits (..., V) and targets (...)."""
    p, logits = precision_of(dtype), as_float64(logits)
    lse, chosen = logits.logsumexp(-1), logits.gather(-1, targets[..., None])[..., 0]
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    summed = (logits.shape[-1] + EXP_ROUNDOFFS) * p.u_sum
    return Bounded(lse - chosen, 4 * p.u * (chosen.abs() + lse.abs() + entropy + 1) + summed)


def uniform_losses(logits: Tensor, dtype: torch.dtype) -> Bounded:
    """The mean of each position's losses over every class that its target could be."""
    p, logits = precision_of(dtype), as_float64(logits)
    likeliest = row_losses(logits, logits.argmax(-1), dtype)
    value = logits.logsumexp(-1) - logits.mean(-1)
    summed = (2 * p.u + logits.shape[-1] * p.u_sum) * value
    return Bounded(value, likeliest.bound + 4 * p.u * logits.abs().mean(-1) + summed)


def mean_loss(logits: Tensor, targets: Tensor, dtype: torch.dtype, smoothing: float = 0.0) -> Bounded:
    p, rows = precision_of(dtype), row_losses(logits, targets, dtype)
    if smoothing:
        uniform = uniform_losses(logits, dtype)
        value = rows.value.lerp(uniform.value, smoothing)
        rows = Bounded(value, rows.bound.lerp(uniform.bound, smoothing) + 4 * p.u * value)
    rounding = (2 * p.u + targets.numel() * p.u_sum) * (rows.value + rows.bound)
    return Bounded(rows.value.mean(), (rows.bound + rounding).mean())
