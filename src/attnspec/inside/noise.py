"""Measures how far rounding may move the results of a module that has no derived bound."""

import torch
from torch import nn

from attnspec.core.precision import Precision
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import weights_of

DEVIATIONS = 4  # see "Noise" in spec/decoder.md


def jittered(module: nn.Module, p: Precision, terms: int) -> list[nn.Module]:
    """Two copies whose weights are moved in opposite directions, as far as rounding could move them."""
    terms = max([terms, *(min(weight.shape[-2:], default=1) for weight in weights_of(module).values())])
    step = DEVIATIONS * (p.u + terms**0.5 * p.u_sum)
    copies = [copy_of(module), copy_of(module)]
    generator = torch.Generator().manual_seed(0)
    for up, down in zip(weights_of(copies[0]).values(), weights_of(copies[1]).values(), strict=True):
        signs = 2 * torch.randint(2, up.shape, generator=generator, dtype=torch.int8) - 1
        # A frozen parameter of zeros and ones may be a mask.
        if up.requires_grad or not up.equal(up.round()):
            change = (up.detach() * signs.to(up.device) * step).nan_to_num(0, 0, 0)
            up.detach().add_(change)
            down.detach().sub_(change)
    return copies
