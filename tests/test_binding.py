"""Conventions and limits are found without an adapter, and never excuse a fault."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnspec
from attnspec.impl.attention import attention
from support import bound, check_clause


def sequence_first(q, k, v):
    return attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


def bottom_right(q, k, v, causal=False):
    keep = torch.ones(q.size(-2), k.size(-2), dtype=torch.bool).tril(k.size(-2) - q.size(-2))
    return attention(q, k, v, keep if causal else None)


def last_keys(q, k, v, window=None):
    distance = torch.arange(q.size(-2))[:, None] - torch.arange(k.size(-2))
    return attention(q, k, v, None if window is None else (distance >= 0) & (distance < int(window)))


def merged_heads(q, k, v, num_heads):
    q, k, v = (x.unflatten(-1, (num_heads, -1)).transpose(1, 2) for x in (q, k, v))
    return attention(q, k, v).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("function", "conventions"),
    [
        (sequence_first, {"layout": "BLHD"}),
        (merged_heads, {"layout": "BLE"}),
        (bottom_right, {"causal": "bottom_right"}),
        (last_keys, {"window": "size", "window_edge": "exclusive", "window_reach": "causal"}),
        (lambda q, k, v: attention(q, k, v, causal=True), {"causality": "always"}),
        (lambda q, k, v, mask: attention(q, k, v, ~mask), {"mask": "block"}),
        (
            lambda q, k, v, mask=None: attention(q, k, v, None if mask is None else mask != 0),
            {"float_mask": "binary"},
        ),
        (
            lambda q, k, v: attention(q.float(), k.float(), v.float()).to(q.dtype),
            {"float64_arithmetic": "float32"},
        ),
    ],
)
def test_a_convention_is_detected_and_then_conforms(function, conventions):
    report = attnspec.assert_conforms(function, effort="quick")
    assert report.conventions.items() >= conventions.items()


def test_a_signature_that_copies_torch_is_held_to_its_corner_until_told_otherwise():
    def copy(query, key, value, is_causal=False):
        return bottom_right(query, key, value, is_causal)

    assert check_clause(copy, "attention.causal_edge").status == "fail"
    assert check_clause(copy, "attention.causal_edge", settings={"causal": "bottom_right"}).status == "pass"


def test_attn_mask_alone_pins_no_polarity():
    subject = bound(
        lambda q, k, v, attn_mask=None: attention(q, k, v, None if attn_mask is None else ~attn_mask)
    )
    assert subject.conventions["mask"] == "block" and "mask" not in subject.conventions.pinned_by


def test_like_names_the_options_of_a_function_that_only_forwards_them():
    assert (
        check_clause(lambda *args, **kwargs: sdpa(*args, **kwargs), "attention.mask", like="torch").status
        == "pass"
    )


def test_a_parameter_with_an_unknown_name_is_bound_by_what_it_does():
    def homemade(q, k, v, look_back=False, sees=None, tile=None):
        return attention(q, k, v, sees, causal=look_back)

    signature = bound(homemade).signature
    assert (signature.roles["causal"], signature.roles["mask"], signature.unbound) == (
        "look_back",
        "sees",
        ["tile"],
    )


def test_a_limit_that_is_not_enforced_fails_until_it_is_declared():
    def whole_tiles(q, k, v):
        keys = max(k.size(-2) // 4 * 4, 1)
        return attention(q, k[..., :keys, :], v[..., :keys, :])

    assert check_clause(whole_tiles, "attention.tiles").status == "fail"
    assert check_clause(whole_tiles, "attention.tiles", settings={"length_multiple": "4"}).status == "pass"


def test_torchs_math_backend_conforms():
    with sdpa_kernel(SDPBackend.MATH):
        attnspec.assert_conforms(sdpa)


@pytest.mark.parametrize(
    ("clause", "trigger"),
    [
        ("attention.adjoint", {"bias": "sunken"}),
        ("attention.bias", {"dtype": "float64", "float32_bias": True}),
        ("attention.scale", {"causal": True}),
    ],
)
def test_the_faults_of_torchs_cpu_kernel_are_rediscovered(clause, trigger):
    found = check_clause(sdpa, clause)
    assert found.status == "fail" and found.counterexample["case"].items() >= trigger.items()


@pytest.mark.parametrize("feature", ["gqa", "window", "negative_offset", "lse_backward"])
def test_a_required_feature_that_is_missing_fails_whether_or_not_a_law_needs_it(feature):
    report = attnspec.audit(attention, effort="quick", dtypes="float32", require=[feature, "causal"])
    assert report.failures and all("required" in check.detail for check in report.failures)
    assert report["attention.causality"].status == "pass"


class BuiltForOneWidth(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.temperature = width**0.5

    def forward(self, q, k, v, dropout_p=0.0):
        weights = attention(q, k, v, scale=1 / self.temperature, return_weights=True)[1]
        return torch.nn.functional.dropout(weights, dropout_p, self.training) @ v


def one_sample_at_a_time(q, k, v):
    assert q.ndim == 4 and len(q) == 1
    return attention(q, k, v)


def switches(q, k, v, mask=False, scale=True, training=False):
    output = attention(q, k, v, causal=mask, scale=None if scale else 1.0)
    return torch.nn.functional.dropout(output, 0.1, training)


@pytest.mark.parametrize(
    ("subject", "clause"),
    [
        (BuiltForOneWidth(64), "attention.dropout_rate"),
        (one_sample_at_a_time, "attention.gradients"),
        (switches, "attention.causality"),
    ],
)
def test_an_unusual_but_right_subject_raises_no_false_alarm(subject, clause):
    assert attnspec.assert_conforms(subject, effort="quick")[clause].status == "pass"


def test_a_decorated_builtin_has_the_options_of_its_docstring():
    assert bound(sdpa_kernel(SDPBackend.MATH)(sdpa), effort="quick").signature.roles["causal"] == "is_causal"


def test_an_overflow_is_shown_on_scaled_scores_that_fit():
    def late_scale(q, k, v):
        return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v

    found = check_clause(late_scale, "accuracy.overflow", effort="quick")
    assert found.status == "hazard" and found.counterexample["case"]["width"] > 1
