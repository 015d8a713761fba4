"""Right losses, written in the ways that people write them, and the steps that faulty ones reuse."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from attnspec.impl.siglip import SigLIPLoss
from gallery.siglip import right


def unit(rows):
    return F.normalize(rows, dim=-1)


def logits_of(x, y, t, b, rows=unit):
    return t.exp() * (rows(x) @ rows(y).T) + b


def terms(logits, offset=0):
    matches = torch.arange(len(logits))[:, None] + offset == torch.arange(logits.shape[1])
    return -F.logsigmoid(logits.where(matches, -logits))


def total(logits):
    return terms(logits).sum() / len(logits)


@right()
def dense(x, y, t, b):
    return total(logits_of(x, y, t, b))


@right()
def in_strips(x, y, t, b, chunk_size=64):
    sums = [terms(logits_of(x[i : i + chunk_size], y, t, b), i).sum() for i in range(0, len(x), chunk_size)]
    return torch.stack(sums).sum() / len(x)


@right()
def cross_entropy_of_unit_rows(image_features, text_features, logit_scale, logit_bias=None):
    logits = logit_scale * image_features @ text_features.T + logit_bias
    targets = torch.eye(len(logits), dtype=logits.dtype)
    return {"loss": F.binary_cross_entropy_with_logits(logits, targets).float() * len(logits)}


@right()
def guarded_and_corrected(x, y, *, temperature: float = 10.0, bias: float = -10.0):
    x, y = (rows * (rows.square().sum(-1, keepdim=True) + 1e-12).rsqrt() for rows in (x, y))
    logits = temperature * x @ y.T + bias
    return (F.softplus(logits).sum() - logits.diagonal().sum()) / len(x)


@right()
def stable_by_hand(x, y, t, b):
    logits = logits_of(x, y, t, b)
    wrongness = logits * (1 - 2 * torch.eye(len(x), dtype=logits.dtype))
    return (wrongness.clamp(min=0) + (-wrongness.abs()).exp().log1p()).sum() / len(x)


@right()
class Anonymous(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.tensor([-10.0]))
        self.register_buffer("second", torch.tensor(10.0))
        self.guard = 1e-8

    def forward(self, left, right):
        left, right = (rows / (rows.norm(dim=-1, keepdim=True) + self.guard) for rows in (left, right))
        return self.second, total(self.second * (left @ right.T) + self.first)


@right()
class Chunked(SigLIPLoss):
    def __init__(self, log_temperature=math.log(10), bias=-10.0):  # noqa: B008
        super().__init__(log_temperature, bias, chunk_size=100)
