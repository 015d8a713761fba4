"""Which parameters of a module are weights, and the lively values that they are audited with."""

import re

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnspec.core.cases import Case

# No initialiser or training run leaves a learnt weight outside these, and stray bits mostly do.
SMALLEST, LARGEST_LEARNT = 1e-30, 1e3
LARGEST_FROZEN = 1e8  # a frozen parameter may be a constant, such as a rotary base
GAIN = re.compile(r"(weight|scale|gain|gamma|temperature|\bg)$")
TABLE = re.compile(r"(^|[._])(mask|cos|sin|freqs?|slopes)($|[._])")


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Integers index or count, and a lazy layer that no call has reached has no shape."""
    return {name: p for name, p in module.named_parameters() if p.is_floating_point() and not is_lazy(p)}


def learnt_names(module: nn.Module) -> frozenset[str]:
    """A frozen parameter may be a mask or a table. If all are frozen, only their names tell which."""
    trained = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    return frozenset(trained or (name for name, _ in module.named_parameters() if not TABLE.search(name)))


def awaits_a_call(thing: object) -> bool:
    return isinstance(thing, nn.Module) and any(map(is_lazy, [*thing.parameters(), *thing.buffers()]))


def is_unset(weight: Tensor) -> bool:
    """Whether it looks like what `torch.empty` left for a checkpoint to overwrite."""
    values = weight.detach().cpu().float()
    size, largest = values.abs(), LARGEST_LEARNT if weight.requires_grad else LARGEST_FROZEN
    if ((size == 0) | ((size >= SMALLEST) & (size <= largest))).all():
        return False
    levels = torch.unique(values)
    is_mask = not weight.requires_grad and len(levels) == 2 and levels[0] < -1 and levels[1] == 0
    return not is_mask


def fill_unset(module: nn.Module) -> list[str]:
    """Give such weights neutral values, 1 for a gain and 0 for the rest, and return their names."""
    unset = {name: weight for name, weight in weights_of(module).items() if is_unset(weight)}
    for name, weight in unset.items():
        is_gain = weight.squeeze().ndim <= 1 and GAIN.search(name)
        weight.detach().fill_(1 if is_gain else 0)
    return list(unset)


def enliven(module: nn.Module, case: Case) -> None:
    """Small or zero initial weights flatten the attention and switch branches off, which hides faults."""
    wholly_frozen = not any(parameter.requires_grad for parameter in module.parameters())
    for name, parameter in module.named_parameters():
        if torch.nn.parameter.is_lazy(parameter) or not (parameter.is_floating_point() and parameter.numel()):
            continue
        # Frozen values may be a mask or a table. If all are frozen, only their names and looks tell which.
        is_table = {"mask", "cos", "sin", "freq", "freqs", "slopes"} & set(name.replace(".", "_").split("_"))
        is_weight = (
            wholly_frozen and not is_table and parameter.numel() > 1 and len(torch.unique(parameter)) != 2
        )
        if parameter.requires_grad or is_weight or not parameter.any():
            values = parameter.detach().squeeze()  # a pointwise convolution is a matrix
            noise = torch.randn(values.shape, generator=case.generator(name))
            if values.ndim > 1:
                values.copy_(noise / max(values.shape[-1], values[0].numel() ** 0.5) ** 0.5)
            elif values.min() == values.max():  # norms, biases and gates, which keep their sign if any
                values.copy_(values.cpu() * (noise / 4).exp() if values.any() else noise / 4)
