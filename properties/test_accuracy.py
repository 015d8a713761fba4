"""Each dtype gets its own precision, over the whole range of scores."""

from attnspec import assert_within, assume, law
from attnspec.kinds.attention.cases import attention_cases

SCORES = ["sparse", "positive", "tiny", "lopsided", "large", "negative", "underflowing", "overflowing"]
SCORES += ["far_below", "far_above", "spike"]
VALUES = ["normal", "one_hot", "constant", "large", "tiny"]
# With few terms in each sum the bound is a few roundoffs, and many rows give a coarser format room to show.
SHARP = {
    "keys": [1, 2, 3],
    "queries": 67,
    "width": [1, 2, 16],
    "scores": "sparse",
    "values": ["normal", "one_hot"],
}


def precise_in(dtype):
    extremes = attention_cases(needs=dtype, dtype=dtype, scores=SCORES, values=VALUES, draws=20)
    few_terms = attention_cases(needs=dtype, dtype=dtype, **SHARP, bias=[None, "normal"], scale=[None, 0.37])
    return lambda body: law(f"accuracy.{dtype}", extremes)(law(f"accuracy.{dtype}", few_terms)(body))


@precise_in("float64")
@precise_in("float32")
@precise_in("float16")
@precise_in("bfloat16")
def test_the_error_is_that_of_the_dtype(attend, case):
    attend.assert_right(case.inputs())


@law("accuracy.ties", attention_cases(scores=["tied", "tied_far"], draws=20))
def test_identical_keys_share_their_weight_equally(attend, case):
    inputs = case.inputs()
    assert_within(attend(inputs).output, attend.expect(inputs, tied=True).output)


@law(
    "accuracy.scores",
    attention_cases(
        scores="one_power_of_two",
        values="markers",
        keys=[2, 5],
        queries=None,
        width=[2, 3, 16, 64, 128],
        value_width=None,
        pairs=True,
        draws=0,
        batch=1,
        group=1,
    ),
)
def test_a_score_of_exact_factors_is_all_but_exact(attend, case):
    assume(case.keys > 1 and case.channels > 1)
    inputs = case.inputs()
    last, first, *_ = attend(inputs).output.double().split(1, dim=-1)  # the weights of those two keys
    assert_within((last / first).log(), attend.expect(inputs).last_score, "the score that the weights imply")


LONG_SUMS = {"batch": 1, "kv_heads": 3, "group": 1, "queries": 1, "width": 1, "value_width": None}


@law(
    "accuracy.sums",
    attention_cases(
        **LONG_SUMS,
        keys=[700, 8191],
        scores=["zero", "normal"],
        values="constant",
        causal=False,
        pairs=True,
        draws=0,
    ),
)
def test_long_sums_do_not_stall(attend, case):
    inputs = case.inputs()
    assert_within(attend(inputs).output, attend.expect(inputs).constant_output)
