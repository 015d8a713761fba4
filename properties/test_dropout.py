"""Dropout zeroes weights independently, rescales the rest, and remembers which for the backward pass."""

import torch

from attnspec import assert_within, assume, law
from attnspec.kinds.attention.cases import HIDING, SCORING, attention_cases
from attnspec.kinds.attention.diagnosis.dropout_faults import AXES, shared_fate, wrong_rate, wrong_survivors
from attnspec.kinds.attention.dropout import RATE_RESOLUTION, assert_rate, disjoint_pairs, kept_weights

MANY = {"needs": "dropout", "batch": 2, "kv_heads": 2, "group": [1, 2], "width": 64, "value_width": None}
MANY |= {"scores": "zero", "values": "one_hot", "causal": False, "work": 10**6, "draws": 0}


@law(
    "attention.dropout_rate",
    attention_cases(
        **MANY | {"causal": [False, True]}, keys=64, queries=[None, 300], dropout=[0.5, 0.1, 0.8]
    ),
    cause=wrong_rate,
)
def test_the_keep_rate_is_one_minus_p(attend, case):
    kept, visible = kept_weights(attend, case)
    heads = slice(1 if attend.conventions["dropout_heads"] == "shared" else None)
    assert_rate(kept[:, heads][visible[:, heads]], 1 - case.dropout, RATE_RESOLUTION, "the share kept")


@law(
    "attention.dropout_independence",
    attention_cases(
        **MANY, keys=[64, 512], queries=[None, 256], dropout=0.5, dtype=["float32", "bfloat16", "float16"]
    ),
    cause=shared_fate,
)
def test_no_weight_shares_the_fate_of_another(attend, case):
    calls = [kept_weights(attend, case.but(seed=case.seed + call)) for call in range(2)]
    assume(calls[0][1].all())
    kept = torch.stack([kept for kept, _ in calls])
    if attend.conventions["dropout_heads"] == "shared":
        kept = kept[:, :, :1]
    for shift, same in disjoint_pairs(kept, AXES):
        assert_rate(same, 0.5, RATE_RESOLUTION, f"the agreement of {shift}")


READABLE = {
    "keys": [2, 5, 17, 40],
    "queries": [1, None, 3, 70],
    "width": 64,
    "value_width": None,
    "dropout": [0.5, 0.2],
}
READABLE |= {"scores": ["integers", "sparse"], "values": "shifted", "returns": ["", "lse"]}


@law(
    "attention.dropout",
    attention_cases(needs="dropout", **READABLE | HIDING | SCORING, draws=30),
    cause=wrong_survivors,
)
@law(
    "attention.dropout",
    attention_cases(needs="dropout backward", **READABLE, mask=[None, "random"], grad="all", draws=20),
    cause=wrong_survivors,
)
def test_the_kept_weights_are_rescaled_in_both_passes(attend, case):
    assume(case.keys <= case.channels)
    inputs = case.inputs()
    inputs.v[..., : case.keys] *= torch.eye(
        case.keys
    )  # these channels read the weights, and the rest mix them
    result, undropped = attend(inputs), attend.expect(inputs)
    # A weight that may underflow cannot be told from a dropped one.
    assume((undropped.exact.hidden | (undropped.weights.value > 2 * undropped.weights.bound)).all())
    expected = attend.expect(inputs, kept=result.output[..., : case.keys] != 0)
    assert_within(result.output, expected.output)
    if case.grad:
        attend.assert_right_gradients(case, result, expected)


@law("attention.dropout_off", attention_cases(needs="dropout eval", dropout=0.5, training=False))
def test_nothing_is_dropped_outside_training(attend, case):
    attend.assert_right(case.inputs())
