"""Losses across ranks. Each is right in one process, so only the ranks can tell them apart."""

import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

from attnspec.impl.ring import PassOn
from gallery.siglip import RANKS, fault, right

THREE = {"world_size": "3"}


def faulty(loss):
    return fault(RANKS, loss.__base__, settings=THREE)(loss)


@right(settings=THREE)
class RingOfRanks(nn.Module):
    def __init__(self, rank=0, world_size=1):
        super().__init__()
        self.rank, self.world_size = rank, world_size

    def visitors(self, y):
        return [y := PassOn.apply(y) for _ in range(self.world_size - 1)]

    def divisor(self, n):
        return n

    def visitor_labels(self, labels):
        return -1

    def forward(self, x, y, logit_scale, logit_bias):
        x, y = (rows.to(torch.promote_types(rows.dtype, torch.float32)) for rows in (x, y))
        labels = 2 * torch.eye(len(x)) - 1
        blocks = [(y, labels), *((rows, self.visitor_labels(labels)) for rows in self.visitors(y))]
        total = sum(-F.logsigmoid(z * (logit_scale * x @ rows.T + logit_bias)).sum() for rows, z in blocks)
        return total / self.divisor(len(x))


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        dist.all_reduce(total := rows.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx, gradient):
        return Summed.apply(gradient)


@right(settings=THREE)
class GatheredRanks(RingOfRanks):
    def gathered(self, y):
        return Summed.apply(torch.stack([y * (rank == self.rank) for rank in range(self.world_size)]))

    def visitors(self, y):
        blocks = self.gathered(y) if self.world_size > 1 else [y]
        return [rows for rank, rows in enumerate(blocks) if rank != self.rank]


@faulty
class LocalNegativesOnly(RingOfRanks):
    """No rank sees another's texts."""

    def visitors(self, y):
        return []


@faulty
class OneHopTooMany(RingOfRanks):
    """A rank's own texts come back round and count as negatives."""

    def visitors(self, y):
        return [y := PassOn.apply(y) for _ in range(self.world_size if self.world_size > 1 else 0)]


@faulty
class SameNeighbourEachHop(RingOfRanks):
    """Each hop sends the rank's own texts again, not those it received."""

    def visitors(self, y):
        return [PassOn.apply(y) for _ in range(self.world_size - 1)]


@faulty
class GatherWithoutGradient(GatheredRanks):
    """The gathered texts carry no gradient home."""

    def gathered(self, y):
        return super().gathered(y.detach())


@faulty
class DividedByGlobalBatch(RingOfRanks):
    """The loss is divided by the global batch, and then averaged over ranks as well."""

    def divisor(self, n):
        return n * self.world_size


@faulty
class MatchesInEveryBlock(RingOfRanks):
    """The diagonal of a visiting block is labelled as matching."""

    def visitor_labels(self, labels):
        return labels


class PassOnBothWays(PassOn):
    @staticmethod
    def backward(ctx, gradient):
        return PassOn.apply(gradient)


@faulty
class GradientGoesForwards(RingOfRanks):
    """Gradients travel the same way as the texts, and reach the wrong rank."""

    def visitors(self, y):
        return [y := PassOnBothWays.apply(y) for _ in range(self.world_size - 1)]
