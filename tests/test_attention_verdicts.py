"""What an attention function offers and declares decides its verdict, and the report claims nothing more."""

import pytest
import torch
from torch import nn

import attnspec
from attnspec import AuditError
from attnspec.core.contract import SPARE_RESULTS
from attnspec.core.reasons import Source
from attnspec.impl.attention import attention
from gallery import entries
from gallery.attention import probing, signatures
from gallery.attention.correct import varlen
from gallery.attention.kernels import Eager
from support import bound, check_clause

QUICK = {"effort": "quick", "dtypes": ("float32",)}


def mask_of_its_own_class(q, k, v, mask=None):
    return attention(q, k, v, None if mask is None else mask.to_dense_blocks())


def mask_refused(q, k, v, mask=None):
    assert mask is None, "no masks yet"
    return attention(q, k, v)


def weights_averaged_over_heads(q, k, v, need_weights=False):
    output, weights = attention(q, k, v, return_weights=True)
    return (output, weights.mean(1)) if need_weights else output


@pytest.mark.parametrize(
    ("function", "feature"), [(mask_of_its_own_class, "mask"), (weights_averaged_over_heads, "weights")]
)
def test_an_offer_that_was_not_judged_is_inconclusive_until_it_is_declared_out(function, feature):
    undecided = check_clause(function, "contract.offers", **QUICK)
    assert undecided.status == "inconclusive" and f"--set without={feature}" in undecided.detail
    assert check_clause(function, "contract.offers", settings={"without": feature}, **QUICK).status == "pass"


def test_a_refusal_keeps_the_subjects_own_words():
    because = bound(mask_refused, **QUICK).limit_on("mask").because
    assert because.source is Source.REFUSAL and "no masks yet" in because.text
    assert check_clause(mask_refused, "contract.offers", **QUICK).status == "pass"


def test_only_the_refused_part_of_an_option_is_a_limit():
    subject = bound(probing.narrow_domain, **QUICK)
    refused = {name for name in subject.features if subject.limit_on(name)}
    assert refused >= {"symmetric_window", "left_window", "overhang", "negative_offset", "short_keys"}
    assert not refused & {"window", "past_window", "offset", "lengths"}
    assert not subject.limits.allow("window", "non_causal")


def test_a_parameter_that_only_resembles_a_role_gets_none():
    assert bound(probing.near_misses, **QUICK).unexercised == [
        "temperature",
        "clip",
        "chunk",
        "slopes",
        "exact",
    ]


def test_a_parameter_that_was_never_passed_gets_no_role():
    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes=None):
        return varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, None, None)

    subject = bound(packed, **QUICK)
    assert subject.unexercised == ["alibi_slopes"] and not subject.notes


def test_a_role_that_no_call_uses_is_listed_as_unexercised():
    assert bound(lambda q, k, v, q_lens=None: attention(q, k, v), **QUICK).unexercised == ["q_lens"]


def test_the_user_gives_a_role_or_takes_it_away():
    left_alone = bound(probing.odd_switch_leaks, settings={"role.autoregressive": "default"}, **QUICK)
    assert left_alone.unexercised == ["autoregressive"]
    told = {"settings": {"role.tau": "scale"}, **QUICK}
    assert (
        check_clause(lambda q, k, v, tau=None: attention(q, k, v), "attention.scale", **told).status == "fail"
    )


def test_a_signature_that_cannot_be_read_is_not_said_to_lack_a_parameter():
    subject = bound(lambda *args, **kwargs: attention(*args, **kwargs), **QUICK)
    assert (
        "could not be read" in str(subject.limit_on("causal")) and "could not be read" in subject.caveats[0]
    )


def torch_names_on_blhd(query, key, value, is_causal=False, enable_gqa=False):
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return Eager(q, k, v, causal=is_causal, offset=0).run()[0].transpose(1, 2)


def test_setting_the_layout_moves_the_outputs_too():
    assert (
        bound(torch_names_on_blhd, settings={"layout": "BLHD"}, **QUICK).conventions["output_layout"]
        == "BLHD"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cure"),
    [
        (torch_names_on_blhd, "layout=BLHD"),
        (probing.keep_mask_blocks, "mask=block"),
        (probing.sliding_window_one_too_wide, "window_edge=inclusive"),
        (probing.causal_in_name_only, "causality=optional"),
    ],
)
def test_a_broken_promise_is_one_finding_that_names_its_setting(function, cure):
    (finding,) = attnspec.audit(function, **QUICK).findings
    assert f"pass --set {cure}." in finding.check.diagnosis


class Holding(nn.Module):
    def __init__(self, factor, **attributes):
        super().__init__()
        vars(self).update(attributes, factor=factor)

    def forward(self, q, k, v):
        return attention(q, k, v, scale=self.factor)


class Given(Holding):
    def __init__(self, scale):
        super().__init__(scale, scale=scale)


@pytest.mark.parametrize(
    ("module", "status"),
    [
        (Holding(1 / 4, head_dim=16), "pass"),
        (Holding(8**-0.5, head_dim=8), "pass"),
        (Holding(1 / 8, d_model=64), "pass"),
        (Given(1 / 8), "pass"),
        (Holding(1 / 8, max_len=64), "fail"),
        (Holding(1 / 8, head_dim=16, d_model=64), "fail"),
        (Holding(1 / 16, head_dim=16, scale=1 / 16), "fail"),
    ],
)
def test_only_a_declared_width_excuses_a_fixed_scale(module, status):
    assert check_clause(module, "attention.output", **QUICK).status == status


@pytest.mark.parametrize(("width", "status"), [("256", "pass"), ("16", "fail")])
def test_the_user_says_which_width_a_held_scale_is_for(width, status):
    told = {"settings": {"min_width": width, "max_width": width}, **QUICK}
    assert check_clause(Holding(1 / 16, scale=1 / 16), "attention.output", **told).status == status


def test_an_attribute_promises_the_causal_rule():
    assert check_clause(Holding(None, causal=True), "attention.causality", **QUICK).status == "fail"


def linear_attention(q, k, v):
    weights = (torch.nn.functional.elu(q) + 1) @ (torch.nn.functional.elu(k) + 1).mT
    return weights / weights.sum(-1, keepdim=True) @ v


def triplet_distance(anchor, positive, negative):
    return anchor.sum() + positive.sum() - negative.sum()


class FlaxLayer(type("Module", (), {"__module__": "flax.linen.module"})):
    def __call__(self, inputs_q, inputs_k=None, inputs_v=None):
        raise RuntimeError("Can't call compact methods on unbound modules")


@pytest.mark.parametrize(
    ("thing", "words"),
    [
        (linear_attention, "is linear attention"),
        (triplet_distance, "does not seem to be attention"),
        (FlaxLayer(), "a module of flax"),
        (Holding(1 / 16, scale=1 / 16), "--set min_width=D"),
        (Given(0.3), "scale = 0.3"),
        (lambda q, k, v, table: v, "--set role.table=ROLE"),
    ],
)
def test_what_cannot_be_judged_is_told_why(thing, words):
    with pytest.raises(AuditError, match=words):
        bound(thing, **QUICK)


def test_linear_attention_is_held_to_softmax_on_request():
    assert check_clause(linear_attention, "attention.output", kind="attention", **QUICK).status == "fail"


def test_a_stopped_gradient_through_the_lse_is_a_hazard_unless_its_api_allows_it():
    stopped = probing.flash_without_lse_gradient
    assert check_clause(stopped, "contract.usual", **QUICK).status == "pass"
    assert check_clause(signatures.every_option(stopped.kernel), "contract.usual", **QUICK).status == "hazard"
    assert (
        check_clause(stopped, "attention.gradients", settings={"lse_gradient": "flows"}, **QUICK).status
        == "fail"
    )


@pytest.mark.slow
def test_transformers_own_sdpa_is_judged_on_its_causal_rule_and_boolean_mask():
    sdpa = pytest.importorskip("transformers.integrations.sdpa_attention").sdpa_attention_forward
    for clause in ("attention.causal_edge", "attention.mask"):
        assert check_clause(sdpa, clause, **QUICK).status == "pass"


@pytest.mark.parametrize(("axis", "status"), [(-1, "pass"), (-2, "fail")])
def test_a_mask_shape_that_only_square_scores_take_is_judged_on_those(axis, status):
    def padded(q, k, v, mask=None):
        if mask is not None and mask.ndim == 2:
            mask = mask.view(len(q), 1, 1, -1).transpose(-1, axis)
        return attention(q, k, v, mask)

    assert check_clause(padded, "attention.mask", dtypes=("float32",)).status == status


def test_a_window_that_is_read_only_under_the_causal_rule_is_spelt_as_it_is_read_there():
    def local(q, k, v, causal=True, window_size=None):
        if not causal or window_size is None:
            return attention(q, k, v, causal=causal)
        back = torch.arange(q.size(-2))[:, None] - torch.arange(k.size(-2))
        return attention(q, k, v, (back >= 0) & (back < window_size))

    assert bound(local, **QUICK).conventions["window"] == "size"


def test_a_dropout_layer_may_be_a_required_argument():
    def attend(q, k, v, dropout):
        weights = (q @ k.mT / q.size(-1) ** 0.5).softmax(-1)
        return (weights if dropout is None else dropout(weights)) @ v

    assert bound(attend, **QUICK).conventions["dropout"] == "layer"
    assert check_clause(attend, "attention.dropout", **QUICK).status == "pass"


def test_the_verdict_line_owns_up_to_a_result_that_was_not_judged():
    def with_weights(q, k, v):
        return attention(q, k, v, return_weights=True)

    def with_scores(q, k, v):
        return attention(q, k, v), q @ k.mT

    assert [bound(f, **QUICK).caveats for f in (with_weights, with_scores)] == [[], [SPARE_RESULTS]]


@pytest.mark.slow
def test_a_broken_promise_keeps_the_named_cause_behind_it():
    entry = next(entry for entry in entries("attention") if entry.name == "bool_mask_added")
    diagnosis = attnspec.audit(entry.subject, **QUICK).findings[0].check.diagnosis
    assert "--set mask=additive" in diagnosis and "boolean mask is added" in diagnosis
