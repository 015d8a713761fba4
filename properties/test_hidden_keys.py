"""A hidden key has no weight at all, so nothing about it can show."""

from functools import partial

import torch

from attnspec import assert_within, assume, law
from attnspec.kinds.attention.cases import HIDING, attention_cases
from attnspec.kinds.attention.diagnosis.explain import explain

SCORES = ["integers", "normal", "negative", "far_below"]
SIZES = {"keys": [2, 5, 17, 70], "queries": [1, None, 3, 19], "scores": SCORES, "softcap": [None, 5.0, 50.0]}
FAR = {"keys": [2, 5, 17], "queries": None, "scores": "far_below"}


def with_huge_hidden_keys(attend, case):
    """The inputs, and the rows that see none of those keys."""
    inputs, half = case.inputs(), case.dtype == "float16"
    exact = attend.expect(inputs).exact
    row = case.random("row").randrange(case.rows)
    poisoned = exact.summed_over_group(exact.visible[:, :, row, :, None].long()) == 0  # (B, Hkv, S, 1)
    spared = ~(exact.visible & poisoned[:, exact.kv_head].mT).any(-1, keepdim=True)
    assume(poisoned.any() and (spared & exact.has_keys).any())

    # Either way, some hidden scores end far above the visible ones.
    loudness = -1 if case.scores == "far_below" else 8 if half else 300
    huge = torch.full_like(inputs.v, 6e4 if half else 1e30)
    loud = inputs.but(k=inputs.k.where(~poisoned, inputs.k * loudness), v=inputs.v.where(~poisoned, huge))
    attend.expect(loud.but(v=inputs.v))  # its scores must fit the dtype too
    return loud, spared


def named_fault(attend, case, boundary):
    return explain(attend, case, boundary, lambda fresh: with_huge_hidden_keys(attend, fresh)[0])


hiding = partial(law, "attention.hidden_keys", cause=named_fault)


@hiding(attention_cases(needs="causal", causal=True, **SIZES))
@hiding(attention_cases(needs="mask", mask=["random", "left"], **SIZES, draws=20))
@hiding(attention_cases(needs="causal", causal=True, **FAR))
@hiding(attention_cases(needs="mask", mask="random", causal=False, **FAR))
@hiding(attention_cases(**HIDING, **SIZES, draws=30))
def test_a_huge_hidden_key_changes_nothing(attend, case):
    loud, spared = with_huge_hidden_keys(attend, case)
    assert_within(attend(loud).output, attend.expect(case.inputs()).output.only(spared))
