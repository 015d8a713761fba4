"""The exact decoder trace holds for the cross-entropy oracle."""

import pytest
import torch

from attnspec import Bounded, assert_within
from attnspec.core.traces import traces
from attnspec.decoder import mean_loss, row_losses

TRACE = traces("decoder")["decoder"]


@pytest.mark.parametrize("prefix", ["", "changed_"])
@pytest.mark.parametrize(("step", "oracle"), [("losses", row_losses), ("loss", mean_loss)])
def test_the_oracle_gives_the_trace(prefix, step, oracle):
    found = oracle(TRACE.steps["logits"], TRACE.inputs[f"{prefix}targets"].long(), torch.float64)
    assert found.bound.max() < torch.finfo(torch.float32).eps
    assert_within(found.value, Bounded(TRACE.steps[prefix + step], found.bound), step)
