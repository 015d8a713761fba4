"""A deep audit reaches 131,072 tokens, and says how far it got."""

import pytest
import torch

from attnspec.diagnose.grouping import diagnose
from attnspec.impl.attention import attention
from attnspec.kinds.attention import contexts
from attnspec.loading.discovery import discover
from attnspec.report.model import merged
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from support import bound

LAWS = [law for law in discover() if law.cases.deep_only]


def checked(function, laws=LAWS, **options):
    subject = bound(function, effort="deep", dtypes=("float32",), **options)
    with like_a_worker():
        return diagnose([merged([check(law, subject) for law in laws])], discover(), subject)[0]


def test_only_a_deep_audit_runs_them():
    subject = bound(attention)
    assert {check(law, subject).status for law in LAWS} == {"unsupported"}


@pytest.mark.slow
def test_a_position_that_wraps_at_16_bits_is_caught():
    def wrapping(q, k, v):
        return attention(q, k, v[..., torch.arange(v.size(-2)) % 2**16, :])

    found = checked(wrapping, [law for law in LAWS if "one_long_axis" in law.name])
    assert found.status == "fail" and "keys > 65536" in found.diagnosis


@pytest.mark.slow
def test_a_subject_whose_memory_grows_fast_is_spared_and_the_rows_are_told(monkeypatch):
    peak = [0]

    def eager(q, k, v, causal=False):
        peak[0] = max(peak[0], 64 * q.size(-2) * k.size(-2))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    monkeypatch.setattr(contexts, "peak_memory", lambda: peak[0])
    found = checked(eager, [law for law in LAWS if "whole_context" in law.name])
    assert found.status == "pass" and "ran on 4,096 tokens, and was checked on rows [0, 1, " in found.detail
