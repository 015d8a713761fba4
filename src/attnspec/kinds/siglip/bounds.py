"""The error that a right implementation may make in the loss and its gradients; see `spec/siglip.md`."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from attnspec.core.compare import Bounded
from attnspec.core.precision import EXP_ROUNDOFFS, Precision, precision_under
from attnspec.kinds.siglip.cases import SCALARS, Batch
from attnspec.kinds.siglip.oracle import Exact, Tower, softplus

LENGTH_GUARD = 1e-6  # what a subject may add to a row's length before it divides
LINEAR_FROM = 20.0  # torch's softplus returns its argument above this, in every dtype
BLOCK = 384  # rows on each side of a block


class Expected:
    """The oracle's answers, each with its bound. Memory grows with n, never with n²."""

    def __init__(self, batch: Batch, conventions: Mapping[str, str], block: int = BLOCK) -> None:
        self.batch, self.conventions = batch, conventions
        self.precision = precision_under(batch.x.dtype, conventions)
        self.strips = [slice(start, start + block) for start in range(0, len(batch.x), block)]
        self.first = self.block(self.strips[0], self.strips[0])  # kept, because most batches have no other

    def block(self, rows: slice, columns: slice) -> "Block":
        return Block(Exact(self.batch, self.conventions, rows, columns), self.precision)

    def blocks(self) -> Iterable["Block"]:
        if len(self.strips) == 1:
            return [self.first]
        return (self.block(rows, columns) for rows, columns in product(self.strips, repeat=2))

    def tower(self, name: str, strip: slice) -> Tower:
        return Tower(getattr(self.batch, name)[strip], self.first.exact.x.normalise)

    @cached_property
    def totals(self) -> Tensor:
        """The loss, its bound, and the largest that the undivided sum may get."""
        totals = torch.zeros(3, dtype=torch.float64)
        for block in self.blocks():
            totals += torch.stack(
                [block.exact.loss, block.loss_error(), (block.summands + block.logit_error).sum()]
            )
        return totals

    def in_range(self, backward: bool) -> bool:
        """Whether every intermediate of any usual method fits the dtype, with a third to spare."""
        f = self.first.exact
        lengths = torch.cat([self.tower(name, strip).length for name, strip in product("xy", self.strips)])
        sizes = [lengths.max() ** 2, f.t + f.bias.abs(), self.totals[2]]
        if backward:
            sizes.append(f.t * f.n * (lengths.max() + lengths.min() ** -2))
        return all(size < self.precision.largest / 1.5 for size in sizes)

    @property
    def loss(self) -> Bounded:
        return Bounded(self.totals[0], self.totals[1])

    def loss_without_cancellation(self) -> Bounded:
        errors = [block.relative_loss_error() for block in self.blocks()]
        return Bounded(self.totals[0], torch.stack(errors).sum())

    def gradients(self, upstream: float = 1.0) -> dict[str, Bounded]:
        """The bounds are those of an upstream gradient of 1, so they hold for any that is no larger."""
        shapes = {"x": self.batch.x.shape, "y": self.batch.y.shape} | dict.fromkeys(SCALARS, torch.Size())
        sums = {name: Bounded(*torch.zeros(2, *shape, dtype=torch.float64)) for name, shape in shapes.items()}
        for block in self.blocks():
            places, errors = {"x": block.exact.rows, "y": block.exact.columns}, block.gradient_errors()
            for name, value in block.exact.gradients().items():
                sums[name].value[places.get(name, ...)] += upstream * value
                sums[name].bound[places.get(name, ...)] += errors[name]
        for name, strip in product("xy", self.strips):
            tower, total = self.tower(name, strip), sums[name]
            total.value[strip] = tower.pull_back(total.value[strip])
            total.bound[strip] = self.first.pulled_back_error(tower, total.bound[strip])
        return sums


class Block:
    """One block's share of each bound."""

    def __init__(self, exact: Exact, precision: Precision) -> None:
        self.exact, self.precision = exact, precision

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
        return (self.row_error(f.x) + 3 * p.u + summed + self.row_error(f.y).T).expm1()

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

    def loss_error(self) -> Tensor:
        return self.summed_error(self.summands, magnitude=1.0)

    def relative_loss_error(self) -> Tensor:
        """With no cancellation, evaluating a term errs in proportion to the term."""
        f = self.exact
        return self.summed_error(f.terms, magnitude=softplus(f.wrongness + self.logit_error).clamp(max=1))

    def summed_error(self, summands: Tensor, magnitude: Tensor | float) -> Tensor:
        f, p = self.exact, self.precision
        drift = softplus(f.wrongness + self.logit_error) - f.terms
        evaluation = (2 * p.u + EXP_ROUNDOFFS * p.u_sum) * (1 + f.logits.abs() + self.logit_error)
        error = drift + magnitude * (evaluation + self.dropped_tail) + p.tiny
        summing = (4 * p.u + f.n**2 * p.u_sum) * (summands + error)
        return (error + summing).sum() / f.n

    def gradient_errors(self) -> dict[str, Tensor]:
        f, p, reach = self.exact, self.precision, self.logit_error
        slope = f.wrongness.sigmoid()
        drift = torch.maximum(
            (f.wrongness + reach).sigmoid() - slope, slope - (f.wrongness - reach).sigmoid()
        )
        kink = (f.logits.abs() <= reach) / 2  # max(l, 0) and |l| have no one slope at 0
        evaluation = 4 * p.u + EXP_ROUNDOFFS * p.u_sum + self.dropped_tail
        error = (drift + kink + evaluation) / f.n + 2 * f.n * p.tiny
        envelope = (slope + 2 * f.matches) / f.n + error
        error = error + envelope * (self.product_error + 4 * p.u + f.n * p.u_sum)
        summed = error + envelope * (f.n * (f.n + f.width) * p.u_sum)
        # This block's share of the n·(n + D) products that may underflow, and of the result, which may too.
        underflow = (3 * f.n * (f.n + f.width) * f.t_slope + 1) * p.tiny * slope.numel() / f.n**2
        return {
            "x": self.unit_error(f.x, f.y, error, envelope),
            "y": self.unit_error(f.y, f.x, error.T, envelope.T),
            "temperature": f.t_slope * (summed * self.absolute_cosines).sum() + underflow,
            "bias": summed.sum(),
        }

    def unit_error(self, tower: Tower, other: Tower, weight_error: Tensor, envelope: Tensor) -> Tensor:
        """e′ in the derivation, or e where the caller normalises."""
        f, p = self.exact, self.precision
        growth = 3 * self.row_error(tower) + 4 * p.u + f.width * p.u_sum + p.tiny * tower.length**3
        growth = growth * tower.normalise
        weights = (1 + growth) * weight_error + growth * envelope
        return f.t * (weights @ other.unit.abs()) + (1 + growth) * 3 * len(other.unit) * (1 + f.t) * p.tiny

    def pulled_back_error(self, tower: Tower, error: Tensor) -> Tensor:
        if not tower.normalise:
            return error
        unit, length = tower.unit.abs(), tower.length
        underflow = (self.exact.width + 2) * self.precision.tiny * (1 + length + 1 / length)
        return (error + unit * (unit * error).sum(-1, keepdim=True)) / length + underflow
