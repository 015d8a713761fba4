"""Only the values of the inputs matter: not where they lie, nor what was called before."""

from torch import Tensor

from attnspec import law
from attnspec.core.errors import Violation
from attnspec.kinds.attention.cases import MASK_ENCODINGS, attention_cases
from attnspec.kinds.attention.strides import LAYOUTS

STRIDES = [f"{name} {layout}" for name in ("q", "k", "v", "all") for layout in LAYOUTS]
DISTINCT = {"batch": 2, "kv_heads": [2, 3], "keys": [5, 17, 70], "queries": [None, 3, 19], "width": [3, 8]}
OPTIONS = {
    "mask": [None, "random"],
    "bias": [None, "normal"],
    "scale": [None, 0.37],
    "window": [None, (2, 2)],
}
OPTIONS |= {
    "lengths": [None, "keys"],
    "sinks": [None, "normal"],
    "softcap": [None, 2.0],
    "padding": [None, "right"],
}
# In-place writes need a mask as large as the scores, or no copy on the way, so those forms come up often.
PLAIN = {"keys": [2, 5, 70], "queries": [None, 3], "width": [3, 16], "scores": "normal", "values": "normal"}
PLAIN |= {
    "mask_axes": ["BHLS", "LS", "BLS", "BS"],
    "bias_axes": ["BHLS", "LS", "BLS", "BS"],
    "mask_encoding": MASK_ENCODINGS,
}


def strided(name, **choices):
    return attention_cases(strides=[f"{name} {layout}" for layout in LAYOUTS], **DISTINCT, **choices)


@law("attention.strides", attention_cases(needs="strides", strides=STRIDES, **DISTINCT))
@law(
    "attention.strides",
    attention_cases(needs="strides backward", strides=STRIDES, grad="all", **DISTINCT, draws=0),
)
@law("attention.strides", strided("upstream", needs="strides backward", grad="all"))
@law(
    "attention.strides",
    strided("mask", needs="strides bool_mask", mask="random", mask_axes=["BHLS", "LS", "BLS", "BS"]),
)
@law(
    "attention.strides",
    strided("bias", needs="strides bias", bias="normal", bias_axes=["BHLS", "LS", "BLS", "BS"]),
)
def test_strides_change_nothing(attend, case):
    attend.assert_wholly_right(case)


@law(
    "attention.inputs_unchanged", attention_cases(**OPTIONS, **PLAIN, grad=["", "all"], pairs=True, draws=30)
)
def test_the_inputs_are_left_as_they_were(attend, case):
    inputs = case.inputs()
    used, fresh = attend.arguments(inputs), attend.arguments(inputs)
    result = attend.run(inputs, used)
    if case.grad:
        fresh["the upstream gradient"] = result.raw("output").detach() + 1
        used["the upstream gradient"] = fresh["the upstream gradient"].clone()
        result.returned.gradients({result.slot("output")[0]: used["the upstream gradient"]})
    for name, tensor in used.items():
        if isinstance(tensor, Tensor) and not tensor.nan_to_num().equal(fresh[name].nan_to_num()):
            raise Violation(
                f"it overwrote {name}", diagnosis=f"It writes into {name}, which is the caller's."
            )
