"""What a careful implementation also gets right. Breaking these is a hazard, not a failure."""

import torch

from attnspec import assume, law
from attnspec.core.errors import OutOfMemory, Rejected, Undecided
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.cases import HIDING, MASK_ENCODINGS, attention_cases
from attnspec.kinds.attention.diagnosis.hazard_faults import empty_row, overflow

EMPTYING = {"mask": "empty_rows", "mask_encoding": ["bool", "number", "infinite"], "values": "shifted"}


@law("attention.empty_rows", attention_cases(needs="mask", **EMPTYING), cause=empty_row)
@law(
    "attention.empty_rows",
    attention_cases(needs="causal more_queries", causal=True, queries=[3, 19, 200], values="shifted"),
    cause=empty_row,
)
@law(
    "attention.empty_rows",
    attention_cases(needs="empty_sequences", lengths="some_empty", batch=2, values="shifted"),
    cause=empty_row,
)
def test_a_row_with_no_key_is_zero(attend, case):
    inputs = case.inputs()
    empty = ~attend.expect(inputs).exact.has_keys
    assume(empty.any())
    rows = torch.where(empty, attend(inputs).output, 0)
    assert not rows.any(), f"a row with no visible key holds {float(rows[rows != 0][0]):.4g}, not 0"


HALF = {"needs": "float16", "dtype": "float16", "width": [16, 64], "keys": [2, 5, 70], "draws": 0}


@law("accuracy.overflow", attention_cases(**HALF, scores="beyond_float16"), cause=overflow)
@law("accuracy.overflow", attention_cases(**HALF, scores="zero", values="near_float16_limit"), cause=overflow)
def test_float16_does_not_overflow_on_the_way_to_an_answer_that_fits(attend, case):
    inputs = case.inputs()
    exact = Expected(inputs, attend.conventions).exact
    assume(exact.products.abs().max() <= torch.finfo(torch.float16).max)  # not so in the narrowest heads
    overflowed = ~attend(inputs).output.isfinite() & exact.has_keys
    assert not overflowed.any(), (
        "the output is not finite, though the scaled scores and the answer fit float16"
    )


ANY_INPUT = {"scores": ["normal", "far_below"], "grad": ["", "q k v"], "mask_encoding": MASK_ENCODINGS}


@law(
    "attention.totality",
    attention_cases(**HIDING, **ANY_INPUT, pairs=True),
)
def test_it_takes_every_input_of_a_form_that_it_takes(attend, case):
    if attend.pace == "compiled":
        raise Undecided("the pairs of options that it refuses were not probed; --set pace=fast does that")
    try:
        attend.exercise(case)
    except OutOfMemory:
        raise
    except Rejected as rejection:
        raise AssertionError(f"it {rejection}") from None
