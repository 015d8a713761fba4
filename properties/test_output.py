"""The output is the oracle's, within the derived bound."""

from attnspec import law
from attnspec.core.errors import Violation
from attnspec.kinds.attention.cases import BIASES, ENCODINGS, HIDING, SCORING, attention_cases
from attnspec.kinds.attention.options import OPTIONS

SCALES = [1.0, 0.37, 0.0, -0.6, 2.5]
BIASED = {"bias": BIASES, "bias_axes": ENCODINGS["bias_axes"]}
FEW = {"keys": [2, 17, 70], "queries": [None, 3], "width": [3, 16], "value_width": None, "scores": "normal"}
FEW |= {"batch": 2, "kv_heads": 2, "group": 1, "values": "normal", "bias": "normal"}
EVERYTHING = (
    HIDING | SCORING | {"mask_encoding": ENCODINGS["mask_encoding"], "returns": ["", "weights", "lse"]}
)


def laws_from_the_table(body):
    """One for each option whose row says what to try."""
    for option in reversed(OPTIONS.values()):
        if option.alone:
            law(option.clause, attention_cases(needs=option.name, **option.alone))(body)
    return body


@law("attention.output", attention_cases(group=1, value_width=None, draws=30))
@law("attention.cross", attention_cases(needs="cross"))
@law("attention.value_width", attention_cases(needs="value_width", value_width=[1, 2, 5, 16, 24, 128]))
@law("attention.grouping", attention_cases(needs="gqa", group=[2, 3, 4, 8], kv_heads=[1, 2, 3, 4]))
@law("attention.scale", attention_cases(needs="scale", scale=SCALES, draws=20))
@law(  # a scale that is not positive turns over a -inf that it meets
    "attention.scale",
    attention_cases(needs="scale causal", **FEW | {"bias": None}, scale=SCALES, causal=True, draws=0),
)
@law("attention.bias", attention_cases(needs="bias", **BIASED, draws=20))
@law(
    "attention.bias",
    attention_cases(needs="bias float32_bias", float32_bias=True, **FEW, pairs=True),
)
@laws_from_the_table
@law("attention.axes", attention_cases(needs="3_axes", axes=3, mask=[None, "random"]))
@law("attention.axes", attention_cases(needs="2_axes", axes=2, mask=[None, "random"]))
@law("attention.weights", attention_cases(needs="weights", **EVERYTHING | {"returns": "weights"}, draws=20))
@law("attention.lse", attention_cases(needs="lse", **EVERYTHING | {"returns": "lse"}, draws=20))
@law("attention.combinations", attention_cases(**EVERYTHING, pairs=True, draws=30))
def test_results_agree_with_the_oracle(attend, case):
    attend.assert_right(case.inputs())


@law("attention.shape", attention_cases(mask=[None, "random"], width=[1, 3, 8, 16]))
def test_the_output_has_the_shape_and_dtype_of_the_inputs(attend, case):
    output = attend(case.inputs()).output
    assert output.shape == (case.batch, case.heads, case.rows, case.channels)
    if output.dtype != case.torch_dtype:
        message = f"the output is {output.dtype} for {case.torch_dtype} inputs"
        raise Violation(message, diagnosis=f"The output is {output.dtype}, not cast to the inputs' dtype.")
