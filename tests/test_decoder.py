"""The decoder laws pass right models and fail wrong ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from attnspec import AuditError, audit
from attnspec.core.options import DTYPES
from attnspec.impl.decoder import Decoder


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.size(1) + 1)[:, None]


def cross_entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def shifted(logits, targets):
    return cross_entropy(logits[:, :-1], targets[:, 1:])


class Model(nn.Module):
    def __init__(self, mix=running_mean, loss=cross_entropy):
        super().__init__()
        self.embed, self.head, self.mix, self.loss = nn.Embedding(11, 8), nn.Linear(8, 11), mix, loss

    def forward(self, tokens, targets=None):
        logits = self.head(self.mix(self.embed(tokens.view(tokens.shape))))
        return logits if targets is None else (logits, self.loss(logits, targets))


class LastLogitsOnly(Model):
    def forward(self, idx, targets=None):
        return super().forward(idx)[:, -1:] if targets is None else super().forward(idx, targets)


class ShiftsItsLabels(Model):
    def forward(self, input_ids, labels=None):
        return super().forward(input_ids, labels)


def rounded_by_the_future(x):
    last = x[:, -1:].detach()
    return (running_mean(x) + last) - last


FAULTS = [
    ("decoder.causality", {"mix": lambda x: running_mean(x) + x.roll(-1, 1).detach()}),  # no gradient
    ("decoder.causality", {"mix": lambda x: running_mean(x) + 1e-12 * x.mean(1, True)}),  # below the noise
    ("decoder.reach", {"mix": torch.tanh}),
    ("decoder.loss", {"loss": shifted}),
    ("decoder.loss", {"loss": lambda *pair: cross_entropy(*pair, reduction="sum")}),
    ("decoder.loss", {"loss": lambda logits, targets: cross_entropy(logits.softmax(-1), targets)}),
]


@pytest.mark.parametrize(("clause", "fault"), FAULTS)
def test_each_clause_fails_alone_on_a_model_that_breaks_it(clause, fault):
    checks = audit(Model(**fault), effort="quick").checks
    assert [check.clause for check in checks if check.status != "pass"] == [clause]
    assert "fail" in {check.status for check in checks}


RIGHT = [Decoder, LastLogitsOnly, lambda: ShiftsItsLabels(loss=shifted), lambda: Model(rounded_by_the_future)]


@pytest.mark.parametrize("build", RIGHT)
def test_a_right_model_passes_in_every_dtype(build):
    assert {check.status for check in audit(build, dtypes=DTYPES).checks} == {"pass"}


def test_noise_is_measured_in_a_model_that_refuses_float64():
    model = Model(mix=lambda x: rounded_by_the_future(x.float() if x.dtype == torch.float64 else x))
    assert audit(model, effort="quick").verdict == "conforms"


def test_a_leak_behind_a_zero_weight_is_found_and_the_original_is_untouched():
    model = Model(mix=lambda x: x.mean(1, True).expand_as(x))
    nn.init.zeros_(model.head.weight)
    checks = audit(model, effort="quick").checks
    assert [check.clause for check in checks if check.status == "fail"] == ["decoder.causality"]
    assert not model.head.weight.any()


def test_a_module_that_takes_no_tokens_is_refused():
    with pytest.raises(AuditError, match="Wrap it"):
        audit(nn.Linear(4, 4), kind="decoder")
