"""The SigLIP loss across ranks (section 3.3 of arXiv 2303.15343): images stay, texts go round a ring."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F


def shift(rows: Tensor, hops: int) -> Tensor:
    """Send `rows` to the rank `hops` ahead, and return those of the rank as far behind."""
    rank, size = dist.get_rank(), dist.get_world_size()
    sent, received = rows.contiguous(), rows.new_empty(rows.shape)
    send = dist.P2POp(dist.isend, sent, (rank + hops) % size)
    receive = dist.P2POp(dist.irecv, received, (rank - hops) % size)
    for request in dist.batch_isend_irecv([send, receive]):
        request.wait()
    return received


class PassOn(torch.autograd.Function):
    """Rows go forwards round the ring, so their gradients go backwards."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return shift(rows, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return shift(gradients[0], -1)


def ring_loss(x: Tensor, y: Tensor, log_temperature: Tensor, bias: Tensor) -> Tensor:
    """This rank's loss on its (n, D) share. The mean over ranks is the loss of the whole batch."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    x, y = F.normalize(x.to(dtype), dim=-1), F.normalize(y.to(dtype), dim=-1)
    t, bias = log_temperature.to(dtype).exp(), bias.to(dtype)

    logits = t * (x @ y.T) + bias  # only a rank's own block holds matches
    matches = torch.eye(len(x), dtype=torch.bool, device=x.device)
    total = -F.logsigmoid(logits.where(matches, -logits)).sum()
    for _ in range(dist.get_world_size() - 1 if dist.is_initialized() else 0):
        y = PassOn.apply(y)  # type: ignore[no-untyped-call]
        total = total - F.logsigmoid(-(t * (x @ y.T) + bias)).sum()
    return total / len(x)  # the local n, because DistributedDataParallel divides by the number of ranks
