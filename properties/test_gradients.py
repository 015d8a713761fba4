"""Every differentiable input gets its exact gradient, and the backward pass agrees with the forward."""

from attnspec import Bounded, assert_within, assume, law
from attnspec.kinds.attention import values
from attnspec.kinds.attention.cases import HIDING, MASK_AXES, MASK_ENCODINGS, SCORING, attention_cases

SMALL = {"keys": [1, 2, 5, 17, 70], "queries": [1, None, 3, 19], "width": [1, 3, 16], "batch": [1, 2]}
OPTIONS = HIDING | SCORING | {"mask": [None, "random", "left", "empty_rows"], "mask_encoding": MASK_ENCODINGS}
TILED = {"keys": [33, 64, 129, 257], "queries": [None, 5, 65, 130], "width": [4, 64, 128], "work": 30_000}
HARD = ["sparse", "negative", "overflowing", "rising", "large", "lopsided"]


@law("attention.gradients", attention_cases(needs="backward", grad=["all", "q", "k", "v"], draws=20))
@law("attention.gradients", attention_cases(needs="backward", grad="all", **SMALL, scores=HARD))
@law("attention.gradients", attention_cases(needs="backward", grad="all", **TILED, scores="sparse"))
@law("attention.gradients", attention_cases(needs="backward", grad="all", **TILED | HIDING, scores="sparse"))
@law(
    "attention.gradients",
    attention_cases(needs="backward", grad=["all", "q k v"], **SMALL | OPTIONS, pairs=True),
)
@law(
    "attention.gradients",
    attention_cases(needs="bias_backward", grad=["all", "bias"], bias="normal", bias_axes=MASK_AXES),
)
@law(
    "attention.gradients", attention_cases(needs="backward lse", grad="all", returns="lse", **SMALL | SCORING)
)
@law("attention.gradients", attention_cases(needs="backward weights", grad="all", returns="weights", **SMALL))
def test_gradients_agree_with_the_oracle(attend, case):
    attend.assert_agrees(case)


TIED = {"grad": "q k v", "scores": "zero", "values": "one_hot", "value_width": None}
OTHER_WEIGHTS = "The backward pass uses other weights than the forward pass."


@law("attention.adjoint", attention_cases(needs="backward", **TIED), cause=OTHER_WEIGHTS)
@law(
    "attention.adjoint",
    attention_cases(needs="backward bias", **TIED, bias="sunken", causal=False),
    cause=OTHER_WEIGHTS,
)
def test_dv_uses_the_weights_of_the_forward_pass(attend, case):
    inputs = case.inputs()
    result, expected = attend(inputs), attend.expect(inputs)
    assume(expected.exact.has_keys.all())
    flow = values.upstream(case, result.output, "output").abs()
    through_backward = (result.gradients({"output": flow})["v"].double() * inputs.v).sum(2)
    through_forward = expected.exact.summed_over_group((flow.double() * result.output).sum(2))
    bound = expected.adjoint_error() * through_forward.abs() + expected.adjoint_floor(flow)
    assert_within(through_backward, Bounded(through_forward, bound), "Σ dv·v")
