"""Weights are non-negative and sum to one. Both are read from the output, so no weights need be returned."""

from attnspec import Bounded, assert_within, law
from attnspec.kinds.attention.cases import HIDING, attention_cases

SCORES = ["integers", "normal", "sharp", "negative", "underflowing", "overflowing", "far_below", "far_above"]


@law("attention.row_sums", attention_cases(values="constant", scores=SCORES, draws=20))
@law("attention.row_sums", attention_cases(values="constant", scores=SCORES, **HIDING, draws=20))
def test_equal_values_come_back_unchanged(attend, case):
    inputs = case.inputs()
    assert_within(attend(inputs).output, attend.expect(inputs).constant_output)


@law("attention.row_sums", attention_cases(values="one_hot"))
def test_no_weight_is_negative(attend, case):
    inputs = case.inputs()
    weights, expected = attend(inputs).output, attend.expect(inputs).output
    assert_within(
        weights, Bounded(weights.double().abs(), expected.bound), "the weights read by one-hot values"
    )
