"""The multi-head laws pass right modules, fail wrong ones, and leave unknown ones undecided."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from attnspec import AuditError, audit
from attnspec.core.options import DTYPES
from attnspec.impl.multihead import FusedMultiHeadAttention as Fused


def statuses(module, **options):
    return {check.clause: check.status for check in audit(module, **options).checks}


class Unlabelled(nn.Module):
    """Always causal, with biases, its matrices in an odd order and no head count to read."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        v, q, k = self.a(x).unflatten(-1, (3, 2, 6)).permute(2, 0, 3, 1, 4)
        return self.b(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def projecting(change):
    class Changed(Fused):
        def project(self, x):
            return change(*super().project(x))

    return Changed(4, 2)


class ReversedHeads(Fused):
    def merge_heads(self, x):
        return super().merge_heads(x.flip(1))


class MergedWithoutTranspose(Fused):
    def merge_heads(self, x):
        return x.reshape(len(x), x.size(2), -1)


class IgnoredFlag(Fused):
    def forward(self, x, causal=False):
        return super().forward(x)


FAULTS = [
    ("mha.output", lambda: projecting(lambda q, k, v: (q * 1.02, k, v))),
    ("mha.output", lambda: IgnoredFlag(4, 2)),
    ("mha.fusion", lambda: projecting(lambda q, k, v: (q, k.roll(1, -1), v))),
    ("mha.head_order", lambda: ReversedHeads(4, 2)),
    ("mha.head_independence", lambda: projecting(lambda q, k, v: (q, k[..., :2].repeat(1, 1, 2), v))),
    ("mha.equivariance", lambda: MergedWithoutTranspose(4, 2)),
    ("mha.traces", lambda: projecting(lambda q, k, v: (q / 2**0.5, k, v))),
]


@pytest.mark.parametrize(("clause", "build"), FAULTS)
def test_each_clause_fails_on_a_module_that_breaks_it(clause, build):
    assert statuses(build(), effort="quick")[clause] == "fail"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_module_passes_every_clause_in_its_own_dtype(dtype):
    checks = audit(Fused(4, 2).to(getattr(torch, dtype))).checks
    assert {(check.status, *check.worst_ratio) for check in checks} == {("pass", dtype)}


def test_weights_are_placed_by_behaviour_and_the_original_is_untouched():
    module = Unlabelled()
    before = copy.deepcopy(module.state_dict())
    report = audit(module, dtypes=DTYPES)
    assert (report.verdict, report.conventions["causality"]) == ("conforms", "always")
    assert report.notes[0].startswith("2 heads; q at a.weight[12:], k at a.weight[24:], v at a.weight[0:]")
    assert module.training
    assert all(weight.equal(before[name]) for name, weight in module.state_dict().items())


def with_positions(q, k, v):
    return q, k * torch.arange(k.size(1))[:, None].cos(), v


@pytest.mark.parametrize("build", [lambda: nn.Linear(4, 4), lambda: projecting(with_positions)])
def test_a_module_whose_weights_cannot_be_placed_is_inconclusive(build):
    assert set(statuses(build()).values()) == {"inconclusive"}


def test_a_head_count_must_divide_the_width():
    with pytest.raises(AuditError, match="does not divide"):
        audit(Fused(4, 2), settings={"heads": 3})
