"""The error that a right implementation may make in the loss and its gradients; see `spec/siglip.md`."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from attnspec.attention.bounds import EXP_ROUNDOFFS
from attnspec.core.compare import Bounded
from attnspec.core.precision import precision_of
from attnspec.siglip.cases import Batch
from attnspec.siglip.oracle import Exact, Tower, softplus

LENGTH_GUARD = 1e-6  # what a subject may add to a row's length before it divides
LINEAR_FROM = 20.0  # torch's softplus returns its argument above this, in every dtype


class Expected:
    """The oracle's answers, each with its bound."""

    def __init__(self, batch: Batch, conventions: Mapping[str, str]) -> None:
        self.exact = Exact(batch, conventions)
        self.precision = precision_of(batch.x.dtype, conventions["float64_arithmetic"])

    def in_range(self, backward: bool) -> bool:
        """Whether every intermediate of any usual method fits the dtype, with a third to spare."""
        f = self.exact
        lengths = torch.cat([f.x.length, f.y.length])
        sizes = [lengths.max() ** 2, f.t + f.bias.abs(), (self.summands + self.logit_error).sum()]
        if backward:
            sizes.append(f.t * f.n * (lengths.max() + lengths.min() ** -2))
        return all(size < self.precision.largest / 1.5 for size in sizes)

    def row_error(self, tower: Tower) -> Tensor:
        """ρ: the relative error in each element of a unit row."""
        p, width = self.precision, self.exact.width
        if not tower.normalise:
            return torch.zeros_like(tower.length)
        guard = LENGTH_GUARD / tower.length + width * p.tiny / tower.length**2
        return 4 * p.u + (width + 4) * p.u_sum + guard

    @cached_property
    def absolute_cosines(self) -> Tensor:
        return self.exact.x.unit.abs() @ self.exact.y.unit.abs().T

    @cached_property
    def product_error(self) -> Tensor:
        """κ: the relative error in each product t·x̂·ŷ and its share of the sum over the width."""
        f, p = self.exact, self.precision
        summed = (f.width + EXP_ROUNDOFFS + 2 * f.t.log().abs()) * p.u_sum
        return (self.row_error(f.x) + self.row_error(f.y).T + 3 * p.u + summed).expm1()

    @cached_property
    def logit_error(self) -> Tensor:
        """E in the derivation."""
        f, p = self.exact, self.precision
        rounded = p.u * (2 * f.t * f.cosines.abs() + f.bias.abs() + 2 * f.logits.abs())
        underflow = 3 * p.tiny * f.width * (1 + f.t)
        return f.t * self.product_error * self.absolute_cosines + rounded + underflow

    @cached_property
    def dropped_tail(self) -> Tensor:
        """θ: what softplus, or its slope, loses by turning linear."""
        size, error = self.exact.logits.abs(), self.logit_error
        return (size + error > LINEAR_FROM) * (-(size - error).clamp(min=LINEAR_FROM)).exp()

    @cached_property
    def summands(self) -> Tensor:
        """A match may be summed as a mismatch, and its logit subtracted afterwards."""
        f = self.exact
        return f.terms + 2 * f.matches * f.logits.abs()

    @cached_property
    def loss(self) -> Bounded:
        f, p = self.exact, self.precision
        drift = softplus(f.wrongness + self.logit_error) - f.terms
        evaluation = (2 * p.u + EXP_ROUNDOFFS * p.u_sum) * (1 + f.logits.abs() + self.logit_error)
        error = drift + evaluation + self.dropped_tail + p.tiny
        summing = (4 * p.u + f.n**2 * p.u_sum) * (self.summands + error)
        return Bounded(f.loss, (error + summing).sum() / f.n)

    def gradients(self, upstream: float = 1.0) -> dict[str, Bounded]:
        """The bounds are those of an upstream gradient of 1, so they hold for any that is no larger."""
        f, p, reach = self.exact, self.precision, self.logit_error
        slope = f.wrongness.sigmoid()
        drift = torch.maximum(
            (f.wrongness + reach).sigmoid() - slope, slope - (f.wrongness - reach).sigmoid()
        )
        error = (drift + 4 * p.u + EXP_ROUNDOFFS * p.u_sum + self.dropped_tail) / f.n + 2 * f.n * p.tiny
        envelope = (slope + 2 * f.matches) / f.n + error
        error = error + envelope * (self.product_error + 4 * p.u + f.n * p.u_sum)
        count = f.n * (f.n + f.width)
        summed = error + envelope * count * p.u_sum
        bounds = {
            "x": self.tower_error(f.x, f.y, error, envelope),
            "y": self.tower_error(f.y, f.x, error.T, envelope.T),
            "temperature": f.t_slope * ((summed * self.absolute_cosines).sum() + 3 * count * p.tiny) + p.tiny,
            "bias": summed.sum(),
        }
        return {name: Bounded(upstream * value, bounds[name]) for name, value in f.gradients().items()}

    def tower_error(self, tower: Tower, other: Tower, weight_error: Tensor, envelope: Tensor) -> Tensor:
        f, p = self.exact, self.precision
        error = f.t * weight_error @ other.unit.abs() + 3 * f.n * (1 + f.t) * p.tiny
        if not tower.normalise:
            return error
        unit, length = tower.unit.abs(), tower.length
        growth = 3 * self.row_error(tower) + 4 * p.u + f.width * p.u_sum + p.tiny * length**3
        error = error + growth * (f.t * envelope @ other.unit.abs() + error)
        underflow = (f.width + 2) * p.tiny * (1 + length + 1 / length)
        return (error + unit * (unit * error).sum(-1, keepdim=True)) / length + underflow
