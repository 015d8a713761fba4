"""How far rounding is likely to move a row of the output along a direction; see `spec/accuracy.md`."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnspec.core.precision import EXP_ROUNDOFFS, precision_of
from attnspec.kinds.attention.bounds import Expected

CELLS_IN_AN_ERROR = 4  # so a step of the grid has 8 cells, and z/√3 > √8 covers them even if they err as one
NARROWEST_CELL = 2.0**-22  # the oracle's own rounding must not part equal scores
MOST_CELLS = 4096  # of a row; the rest wrap around, and merging cells only widens the bound
LEAST_DEVIATION = 1e-150  # below this, the squares underflow in float64
LONGEST_TILE, FEWEST_TILES = 64, 16  # of keys, whose part of the output a kernel may hold on its own


@dataclass(frozen=True)
class Allowance:
    """For each row: limits that always hold, and standard deviations. Other rows may share some of each."""

    shared_limit: Tensor
    shared_deviation: Tensor
    own_limit: Tensor
    own_deviation: Tensor
    key_reach: Tensor  # (rows, cells): of the rounding of each cell of keys, which every row reads

    def at(self, z: float) -> Tensor:
        deviations = self.shared_deviation + self.own_deviation + deviation_of(self.key_reach)
        return self.shared_limit + self.own_limit + z * deviations


class Rounding:
    """One error for each key, which moves its weight by at most `reach`. Keys in one cell may err as one."""

    def __init__(self, reach: Tensor, rounded: Tensor, typical_error: Tensor | float) -> None:
        self.reach = reach
        self.count = min(MOST_CELLS, 2 ** (2 * reach.shape[-1]).bit_length())
        self.cells = (rounded * (CELLS_IN_AN_ERROR / typical_error)).long().bitwise_and_(self.count - 1)

    def by_cell(self, levers: Tensor) -> Tensor:
        sums = levers.new_zeros(len(levers), self.count)
        return sums.scatter_add_(1, self.cells.expand_as(levers), self.reach * levers)


class Noise:
    """The roundings in some rows of one head. Every tensor here lacks the axes of batch and head."""

    def __init__(self, expected: Expected) -> None:
        f = expected.exact
        self.expected, self.precision, self.inputs = expected, expected.precision, expected.inputs
        self.q, self.k, self.v, self.output = f.q[0, 0], f.k[0, 0], f.v[0, 0], f.output[0, 0]
        self.weights, self.products, self.capped = f.weights[0, 0], f.products[0, 0], f.capped[0, 0]
        self.bias = None if f.bias is None else f.bias[0, 0]
        self.shifted = f.shifted[0, 0].nan_to_num(neginf=0.0)
        # Rounding acts on weights that the other errors have already moved.
        self.ceilings = expected.ceilings[0, 0, :, : len(self.k)]
        self.growth = expected.ceilings[0, 0].sum(-1).sqrt()  # Z

    def typical(self, errors: Tensor) -> Tensor:
        return dot(self.weights, errors).clamp(min=NARROWEST_CELL)[:, None]

    def rounding(self, errors: Tensor, rounded: Tensor) -> Rounding:
        return Rounding(self.ceilings * errors, rounded, self.typical(errors))

    @cached_property
    def product_error(self) -> Tensor:
        """The sum over channels, the product, the scaled product, and a cap."""
        p, cap = self.precision, self.inputs.softcap
        summing = (self.q.shape[1] + 2) * p.u_sum * abs(self.inputs.effective_scale)
        error = self.products.abs().mul_(math.sqrt(2) * p.u)
        error.add_(self.expected.absolute_products[0, 0], alpha=summing)
        return error if cap is None else error + 3 * p.u * self.capped.abs() + (8 * p.u_sum + p.tiny) * cap

    @cached_property
    def score_error(self) -> Tensor:
        """The distance from the maximum, its multiple, a log-softmax, the exponential and the quotient."""
        f, p = self.expected.exact, self.precision
        squares = (self.shifted - f.log_total[0, 0]).square_().addcmul_(self.shifted, self.shifted, value=2)
        if self.bias is not None:
            squares.add_((self.capped + self.bias).square_(), alpha=2)
        error = squares.add_(2).sqrt_().mul_(p.u)
        return error.add_(EXP_ROUNDOFFS * p.u_sum + self.expected.lse_rounding[0, 0])

    @cached_property
    def own_roundings(self) -> list[Rounding]:
        if self.bias is None and self.inputs.softcap is None:  # then equal products are equal scores
            return [self.rounding(self.score_error.hypot(self.product_error), self.shifted)]
        return [
            self.rounding(self.score_error, self.shifted),
            self.rounding(self.product_error, self.products),
        ]

    @cached_property
    def key_rounding(self) -> Rounding:
        """Keys share a cell if they are alike along one fixed direction."""
        p, scale = self.precision, abs(self.inputs.effective_scale)
        squares = torch.addmm(self.products.square(), self.q.square(), self.k.square().T, alpha=scale**2)
        operands = self.q.abs().sum(-1, keepdim=True) + self.k.abs().sum(-1) + 4
        error = squares.sqrt_().mul_(p.u).add_(operands, alpha=p.tiny * max(1.0, scale))
        probe = torch.randn(self.k.shape[1], dtype=self.k.dtype, generator=torch.Generator().manual_seed(0))
        step = max(p.u, NARROWEST_CELL) * float(self.k.norm(dim=-1).mean()) + p.tiny
        return Rounding(error.mul_(self.ceilings), self.k @ probe, step)

    @cached_property
    def shared_roundings(self) -> list[Rounding]:
        """Every row may read the same bias, and lose its least weights."""
        p, roundings = self.precision, []
        if self.bias is not None:
            roundings.append(self.rounding(2 * p.u * self.bias.abs(), self.bias))
        if p.tiny > p.tiny_sum:  # float16, where the weights of a long row are subnormal
            roundings.append(Rounding(self.ceilings.clamp(max=p.tiny), self.weights, p.tiny))
        return roundings

    @cached_property
    def slope(self) -> Tensor | None:
        return None if self.inputs.softcap is None else 1 - (self.capped / self.inputs.softcap) ** 2

    def response(self, change: Tensor) -> Tensor:
        """The derivative of the output as the scores move along `change`."""
        moved = self.weights * change
        return moved @ self.v - moved.sum(-1, keepdim=True) * self.output

    @cached_property
    def scale_response(self) -> Tensor:
        return self.response(self.products if self.slope is None else self.products * self.slope)

    @cached_property
    def constant_responses(self) -> list[Tensor]:
        """To each constant that may multiply a whole tensor."""
        others = [None if self.slope is None else self.capped, self.bias]
        return [self.scale_response, *(self.response(x) for x in others if x is not None)]

    @cached_property
    def channel_limits(self) -> tuple[Tensor, Tensor]:
        """What is rounded channel by channel: the part that rows may share, and their own."""
        p, keys = self.precision, len(self.k)
        tile = min(LONGEST_TILE, math.ceil(keys / FEWEST_TILES))
        weights = pad(self.weights, (0, -keys % tile)).reshape(len(self.q), -1, tile).transpose(0, 1)
        parts = weights @ pad(self.v, (0, 0, 0, -keys % tile)).reshape(-1, tile, self.v.shape[1])
        running = parts.cumsum(0)
        largest_sum = running.amax(0).clamp(min=0) - running.amin(0).clamp(max=0)
        absolute = self.weights @ self.v.abs()
        shared = p.u_sum * (3 * keys * largest_sum + (tile + math.sqrt(keys)) * absolute)
        shared += self.expected.floor(keys) + 2 * keys * p.tiny_sum * self.v.abs().amax(0)
        if p.u > precision_of(self.inputs.q.dtype).u:  # the values themselves are rounded
            shared += p.u * absolute
        return shared, p.u * (parts.abs_().sum(0) + 2 * self.output.abs())

    def along(self, direction: Tensor) -> Allowance:
        """What ⟨direction, error⟩ may be, in each row."""
        p, expected = self.precision, self.expected
        pulls, mean = direction @ self.v.T, dot(direction, self.output)
        centred = pulls - mean[:, None]
        # An error made before normalising pulls away from the output, and a later one away from zero.
        levers = torch.maximum(pulls.abs_(), centred.abs())

        gradient = centred.mul_(self.weights if self.slope is None else self.weights * self.slope)
        operands = 2 * p.u * abs(self.inputs.effective_scale) * dot(self.q.abs(), (gradient @ self.k).abs())
        gain = (expected.relative_error + expected.sink_drift).flatten() * mean.abs()
        stretch = 4 * p.u + (self.q.shape[1] + 4) * p.u_sum
        constants = stretch * sum(dot(direction, response).abs() for response in self.constant_responses)
        shared, own = (dot(direction.abs(), limit) for limit in self.channel_limits)
        return Allowance(
            shared_limit=gain + self.growth * constants + shared,
            shared_deviation=deviation(self.shared_roundings, levers),
            own_limit=self.growth * operands + own,
            own_deviation=deviation(self.own_roundings, levers),
            key_reach=self.key_rounding.by_cell(levers),
        )

    def likeness(self, probes: Tensor) -> Tensor:
        """Equal for rows whose scores, against some mixtures of keys, differ by less than their rounding."""
        step = (2 * self.typical(self.score_error + self.product_error)).log2().ceil().exp2()
        return (self.q @ probes.T * self.inputs.effective_scale / step).round().long()


def deviation(roundings: list[Rounding], levers: Tensor) -> Tensor:
    total = levers.new_zeros(len(levers))
    for rounding in roundings:
        total = total.hypot(deviation_of(rounding.by_cell(levers)))
    return total


def deviation_of(reaches: Tensor) -> Tensor:
    """Of a sum of independent errors, each uniform within its reach."""
    length: Tensor = reaches.norm(dim=-1)
    return length / math.sqrt(3) + LEAST_DEVIATION


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum("ij,ij->i", a, b)
