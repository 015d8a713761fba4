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


def mean_loss(logits: Tensor, targets: Tensor, dtype: torch.dtype) -> Bounded:
    p, rows = precision_of(dtype), row_losses(logits, targets, dtype)
    rounding = (2 * p.u + targets.numel() * p.u_sum) * (rows.value + rows.bound)
    return Bounded(rows.value.mean(), (rows.bound + rounding).mean())
