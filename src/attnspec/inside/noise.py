"""Measures how far rounding may move a result that has no derived bound: by moving what it is made from."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from attnspec.core.compare import Bounded, as_float64
from attnspec.core.precision import Precision
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import weights_of

DEVIATIONS = 4  # see "Noise" in spec/decoder.md


class Jitter:
    """The relative error that a rounded sum of `terms` products may hold, with random signs."""

    def __init__(self, p: Precision, terms: int, generator: torch.Generator) -> None:
        self.step: float = DEVIATIONS * (p.u + terms**0.5 * p.u_sum)
        self.tiny, self.generator = p.tiny, generator

    def of(self, tensor: Tensor) -> Tensor:
        signs = 2 * torch.randint(2, tensor.shape, generator=self.generator, dtype=torch.int8) - 1
        return (tensor.detach() * signs.to(tensor.device) * self.step).nan_to_num(0, 0, 0)

    def around(
        self, exact: Mapping[str, Tensor], moved: Mapping[str, Tensor], judged: Tensor
    ) -> dict[str, Bounded]:
        """Where a second right run may lie, given the results without and with the jitter."""

        def largest(tensor: Tensor) -> float:
            return float(tensor.where(judged & tensor.isfinite(), 0).abs().max())

        values = {name: as_float64(result) for name, result in exact.items()}
        noise = max(
            largest(as_float64(moved[name]) - t) + self.step * largest(t) for name, t in values.items()
        )
        bound = 2 * noise + self.tiny  # each of the two runs errs
        return {name: Bounded(t, torch.full_like(t, bound)).only(judged) for name, t in values.items()}


def jittered(module: nn.Module, p: Precision, terms: int) -> list[nn.Module]:
    """Two copies whose weights are moved in opposite directions, as far as rounding could move them."""
    terms = max([terms, *(min(weight.shape[-2:], default=1) for weight in weights_of(module).values())])
    jitter, copies = Jitter(p, terms, torch.Generator().manual_seed(0)), [copy_of(module), copy_of(module)]
    for up, down in zip(weights_of(copies[0]).values(), weights_of(copies[1]).values(), strict=True):
        change = jitter.of(up)
        if up.requires_grad or not up.equal(up.round()):  # a frozen parameter of zeros and ones may be a mask
            up.detach().add_(change)
            down.detach().sub_(change)
    return copies
