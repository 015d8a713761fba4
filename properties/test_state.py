"""A call knows nothing of the calls before it."""

from torch import Tensor

from attnspec import assert_within, law
from attnspec.core.errors import blaming
from attnspec.kinds.attention.cases import attention_cases

SMALL = {"keys": [2, 5, 70], "queries": [1, None, 3], "scores": ["integers", "normal"], "values": "normal"}
OPTIONS = {
    "mask": [None, "random"],
    "bias": [None, "normal"],
    "scale": [None, 0.37],
    "window": [None, (2, 2)],
}


@law("attention.stateless", attention_cases(**SMALL, **OPTIONS))
def test_new_values_in_the_same_storage_give_a_new_answer(attend, case):
    first, second = case.inputs(), case.but(seed=case.seed + 1).inputs()
    attend.assert_right(second)
    arguments = attend.arguments(first)
    attend.run(first, arguments)
    for name, value in attend.arguments(second).items():
        if isinstance(value, Tensor) and value.shape == arguments[name].shape:
            arguments[name].data.copy_(value)
    with blaming("It misses new values in the same storage, as a cache keyed by address does."):
        assert_within(attend.run(second, arguments).output, attend.expect(second).output, "the second output")
    # Fresh storage again, because an output may be a view of the values.
    earlier = attend(first)
    assert_within(earlier.output, attend.expect(first).output)
    attend(second)
    with blaming("A later call overwrites the output of an earlier one."):
        assert_within(earlier.output, attend.expect(first).output, "the first output, after a second call,")


@law("attention.stateless", attention_cases(**SMALL, **OPTIONS, grad=["", "all"], draws=20))
def test_the_options_of_one_call_do_not_reach_another(attend, case):
    plain = case.but(
        seed=case.seed + 1, mask=None, bias=None, scale=None, window=None, causal=not case.causal
    )
    inputs = case.inputs()
    result, expected = attend(inputs), attend.expect(inputs)
    if attend.takes(plain):
        attend.assert_right(plain.inputs())
    attend.assert_right(inputs)
    if case.grad:
        attend.assert_agrees(case)
        attend(case.but(seed=case.seed + 2).inputs())  # the same call on other values
        with blaming("The backward pass reads what a later call left behind."):
            attend.assert_right_gradients(case, result, expected)
