"""Copies of a tensor that hold the same values in unusual places."""

import torch
from torch import Tensor

LAYOUTS = ("swapped", "padded", "offset", "expanded", "transposed", "sliced")
FILLER = 7  # what a subject reads if it assumes packed memory


def placed(x: Tensor, layout: str | None, device: str) -> Tensor:
    """A fresh copy of `x` on `device`, so that the subject can do nothing to the oracle's inputs."""
    x = x.detach()

    def filled(*shape: int) -> Tensor:
        return torch.full(shape, FILLER, dtype=x.dtype, device=device)

    *leading, last = x.shape
    if layout == "swapped" and x.ndim > 2:  # heads and positions, as after splitting a projection
        home = filled(*x.transpose(-2, -3).shape).transpose(-2, -3)
    elif layout == "transposed" and x.ndim > 1:
        home = filled(*x.mT.shape).mT
    elif layout == "padded":  # a third of a fused projection
        home = filled(*leading, 3 * last)[..., last : 2 * last]
    elif layout == "sliced":
        home = filled(*leading, 2 * last)[..., ::2]
    elif layout == "offset":
        home = filled(x.numel() + 16)[16:].view(x.shape)
    elif layout == "expanded" and x.equal(x[:1].expand_as(x)):
        return filled(*x.shape)[:1].copy_(x[:1]).expand(x.shape).detach()
    else:
        home = torch.empty(x.shape, dtype=x.dtype, device=device)
    return home.copy_(x).detach()
