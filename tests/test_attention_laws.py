"""Each named law fails on a function that breaks it, and passes on one that does not."""

import pytest
import torch

from support import check_clause


def weights_of(q, k, causal):
    scores = q @ k.mT / q.size(-1) ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future & causal, -torch.inf).softmax(-1)


def right(q, k, v, causal=False):
    return weights_of(q, k, causal) @ v


def normalises_columns(q, k, v):
    return (q @ k.mT / q.size(-1) ** 0.5).softmax(-2) @ v


def sums_to_one_with_negative_weights(q, k, v):
    return (2 * weights_of(q, k, False) - 1 / k.size(-2)) @ v


def prefers_early_keys(q, k, v):
    return (q @ k.mT / q.size(-1) ** 0.5 - 0.1 * torch.arange(k.size(-2), dtype=q.dtype)).softmax(-1) @ v


def masks_after_the_softmax(q, k, v, causal=False):
    weights = weights_of(q, k, False)
    return (weights.tril() if causal else weights) @ v


def cannot_turn_causal_off(q, k, v, causal=False):
    return right(q, k, v, True)


@pytest.mark.parametrize(
    ("clause", "faulty"),
    [
        ("attention.row_sums", normalises_columns),
        ("attention.row_sums", sums_to_one_with_negative_weights),
        ("attention.equivariance", prefers_early_keys),
        ("attention.key_order", prefers_early_keys),
        ("attention.causality", masks_after_the_softmax),
        ("attention.reach", cannot_turn_causal_off),
        ("attention.traces", normalises_columns),
    ],
)
def test_a_law_tells_wrong_from_right(clause, faulty):
    assert check_clause(faulty, clause).status == "fail"
    assert check_clause(right, clause).status == "pass"
