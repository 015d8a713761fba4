"""Each SigLIP clause fails on a loss that breaks it, and right losses conform however they are written."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnspec
from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.laws import discover
from attnspec.core.options import Options
from attnspec.impl.attention import attention
from attnspec.impl.decoder import Decoder
from attnspec.impl.multihead import FusedMultiHeadAttention
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.siglip import bind, resembles


def unit(rows):
    return F.normalize(rows, dim=-1)


def terms(logits):
    return -F.logsigmoid((2 * torch.eye(len(logits), dtype=logits.dtype) - 1) * logits)


def total(logits):
    return terms(logits).sum() / len(logits)


def variant(*, rows=unit, scalars=lambda t, b: (t.exp(), b), reduce=total):
    def loss(x, y, t, b):
        t, b = scalars(t, b)
        return reduce(t * (rows(x) @ rows(y).T) + b)

    return loss


def cross_entropy_of_unit_rows(image_features, text_features, logit_scale, logit_bias=None):
    logits = logit_scale * image_features @ text_features.T + logit_bias
    targets = torch.eye(len(logits), dtype=logits.dtype)
    return {"loss": F.binary_cross_entropy_with_logits(logits, targets).float() * len(logits)}


def guarded_and_corrected(x, y, *, temperature: float = 10.0, bias: float = -10.0):
    x, y = (rows * (rows.square().sum(-1, keepdim=True) + 1e-12).rsqrt() for rows in (x, y))
    logits = temperature * x @ y.T + bias
    return (F.softplus(logits).sum() - logits.diagonal().sum()) / len(x)


class Anonymous(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.tensor([-10.0]))
        self.register_buffer("second", torch.tensor(10.0))
        self.guard = 1e-8

    def forward(self, left, right):
        left, right = (rows / (rows.norm(dim=-1, keepdim=True) + self.guard) for rows in (left, right))
        return self.second, total(self.second * (left @ right.T) + self.first)


RIGHT = [
    (variant(), "log", "inside"),
    (cross_entropy_of_unit_rows, "linear", "caller"),
    (guarded_and_corrected, "linear", "inside"),
    (Anonymous(), "linear", "inside"),
]
FAULTY = [
    ("siglip.loss", variant(reduce=lambda logits: terms(logits).mean())),
    ("siglip.loss", variant(scalars=lambda t, b: (t.exp(), -b))),
    ("siglip.loss", variant(reduce=lambda logits: total(logits.clamp(-80, 80)))),
    ("siglip.swap", variant(reduce=lambda logits: terms(logits).triu().sum() / len(logits))),
    ("siglip.permutation", variant(reduce=lambda logits: terms(logits)[:2, :2].sum() / len(logits))),
    ("siglip.label_flip", variant(reduce=lambda logits: total(logits) + terms(logits).diagonal().mean())),
    ("siglip.row_length", variant(rows=lambda rows: F.normalize(rows, dim=-1, eps=0.1))),
    ("siglip.tower_gradients", variant(rows=lambda rows: rows / rows.norm(dim=-1, keepdim=True).detach())),
    ("siglip.temperature_gradient", variant(scalars=lambda t, b: (t.detach().exp(), b))),
    ("siglip.bias_gradient", variant(scalars=lambda t, b: (t.exp(), 2 * b - b.detach()))),
    ("siglip.traces", variant(scalars=lambda t, b: (t.exp(), 0 * b))),
]


@pytest.mark.parametrize(("loss", "temperature", "normalisation"), RIGHT)
def test_a_right_loss_conforms_under_its_own_conventions(loss, temperature, normalisation):
    found = attnspec.assert_conforms(loss).conventions
    assert (found["temperature"], found["normalisation"]) == (temperature, normalisation)


@pytest.mark.parametrize(("clause", "loss"), FAULTY)
def test_a_clause_fails_on_a_loss_that_breaks_it(clause, loss):
    with like_a_worker():
        subject = bind(loss, Options())
        assert [check(law, subject).status for law in discover() if law.clause == clause] == ["fail"]


def test_every_clause_has_a_loss_that_breaks_it():
    assert {clause for clause, _ in FAULTY} == {name for name in clauses() if name.startswith("siglip.")}


def test_the_module_that_was_handed_over_keeps_its_scalars():
    module = Anonymous()
    assert "`second` and the bias is `first`" in bind(module, Options()).notes[0]
    assert (module.first.item(), module.second.item(), module.guard) == (-10, 10, 1e-8)


def test_other_kinds_are_not_claimed():
    others = [attention, F.scaled_dot_product_attention, lambda a, b, c, scale, bias: a, Decoder()]
    assert not any(map(resembles, [*others, FusedMultiHeadAttention(4, 2), nn.MultiheadAttention(4, 2)]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda image, text: total(image @ text.T), "Cannot find the loss's temperature"),
        (lambda x, y, t, b: math.sqrt(-1), "takes no batch"),
        (variant(reduce=terms), "not a loss"),
    ],
)
def test_a_target_that_cannot_be_audited_says_why(loss, message):
    with pytest.raises(AuditError, match=message):
        attnspec.audit(loss)
