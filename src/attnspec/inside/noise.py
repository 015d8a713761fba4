"""The weights that a model is audited with, and the copies that measure its rounding noise."""

import torch
from torch import nn

from attnspec.core.cases import Case
from attnspec.core.precision import Precision
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import weights_of

DEVIATIONS = 4  # see "Noise" in spec/decoder.md


def enliven(module: nn.Module, case: Case) -> None:
    """Small or zero initial weights flatten the attention and switch branches off, which hides faults."""
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or not (parameter.is_floating_point() and parameter.numel()):
            continue
        if parameter.requires_grad or not parameter.any():  # frozen values may be a mask or a table
            values, noise = parameter.detach(), torch.randn(parameter.shape, generator=case.generator(name))
            if values.squeeze().ndim > 1:
                values.copy_(noise / max(values.shape[-1], values[0].numel() ** 0.5) ** 0.5)
            elif values.min() == values.max():  # norms, biases and gates, which keep their sign if any
                values.copy_(values.cpu() * (noise / 4).exp() if values.any() else noise / 4)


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
