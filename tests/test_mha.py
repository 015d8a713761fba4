"""What the gallery does not show: binding, diagnoses, dtypes and unknown architectures."""

import copy

import pytest
import torch
from torch import nn

from attnspec import AuditError, audit
from attnspec.core.options import DTYPES
from attnspec.impl.multihead import FusedMultiHeadAttention as Fused
from attnspec.inside.weights import enliven
from attnspec.mha import MhaCase
from gallery.mha import correct, mutants, probing
from gallery.mha.probing import Bare, with_forward
from gallery.small_subjects import judged
from support import bound, check_clause


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_right_module_passes_the_oracle_in_its_own_dtype(dtype):
    report = audit(Fused(4, 2).to(getattr(torch, dtype)), effort="quick")
    assert report.verdict == "conforms"
    for clause in ("mha.output", "mha.gradients", "mha.fusion", "mha.traces"):
        assert (report[clause].status, *report[clause].worst_ratio) == ("pass", dtype)


@pytest.mark.parametrize(
    ("module", "found"),
    [
        (correct.handout, "2 heads; q in fused.weight, k in fused.weight from element 64"),
        (correct.torch_module, "4 heads; q in in_proj_weight, k in in_proj_weight from element 1024"),
        (correct.per_head, "3 heads; q in a.weight from element 48, k in a.weight from element 96"),
        (correct.transposed, "2 heads; q in w_in, k in w_in from element 16"),
        (correct.partial_rotary, "4 heads on 2 KV heads, rotary on 4 channels, neighbours, base 500"),
        (correct.alibi, "4 heads, ALiBi"),
        (correct.normed, "4 heads, QK RMSNorm"),
    ],
)
def test_weights_are_placed_with_no_options_and_the_original_is_untouched(module, found):
    before = copy.deepcopy(module.state_dict())
    report = audit(module, effort="quick")
    assert report.notes[0].startswith(found)
    assert report["mha.output"].status == "pass"
    assert module.training
    assert all(weight.equal(before[name]) for name, weight in module.state_dict().items())


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (mutants.model_width, "√(model width)"),
        (mutants.merged_flat, "no transpose"),
        (mutants.late_edge, "off by one"),
        (mutants.keys_unturned, "Only one of q and k"),
        (mutants.lopsided_window, "one key too far ahead"),
    ],
)
def test_a_named_fault_is_diagnosed(module, words):
    assert words in audit(module, effort="quick")["mha.output"].diagnosis


@pytest.mark.parametrize(
    ("module", "words"),
    [(mutants.timid_fill, "lowered by a finite amount"), (mutants.time_norm, "output of second (OverTime)")],
)
def test_a_leak_is_named_or_placed(module, words):
    assert words in audit(module, effort="quick")["mha.causality"].diagnosis


def test_a_fault_that_mixes_queries_does_not_pass_for_a_decoder_block():
    assert bound(mutants.merged_flat).conventions["context"] == "keys"
    assert bound(correct.torch_decoder_layer).conventions["context"] == "memory"


class ForgetsBatchFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


def test_attention_across_the_batch_is_a_hazard_and_fails_once_the_layout_is_pinned():
    assert check_clause(ForgetsBatchFirst(), "contract.usual").status == "hazard"
    assert check_clause(correct.torch_decoder_layer, "contract.usual").status == "pass"
    pinned = check_clause(ForgetsBatchFirst(), "mha.batch_independence", settings={"layout": "batch_first"})
    assert pinned.status == "fail"


def test_the_encoder_layers_fast_path_misreads_a_float_mask():
    (failure,) = audit(mutants.torch_encoder_layer).failures
    assert (failure.clause, failure.counterexample["case"]["mask"]) == ("mha.paths", "bias")


class Kernelised(Bare):
    def weigh(self, x, source=None):
        return self.split(self.q(x)).relu() @ self.split(self.k(x)).relu().mT


class Inline(Kernelised):
    """A right attention as a part, and an unknown one in its own code."""

    def forward(self, x):
        return self.attend(self.inner(x))


def cached(m, x, past_key_values=None):
    return m.attend(x)


@pytest.mark.parametrize(
    ("module", "step"),
    [
        (Kernelised(), "architecture=other"),
        (with_forward(cached), "without=cache"),
        (probing.Scaled(scale=0.3), "scale=0.3"),
        *(
            pytest.param(module, step, marks=pytest.mark.slow)
            for module, step in [
                (probing.Twice(Kernelised()), "architecture=other"),
                (Inline(inner=Bare()), "architecture=other"),
                (with_forward(lambda m, x, mask=None: m.attend(x, keep=mask and mask.keep)), "without=mask"),
                (with_forward(lambda m, x, need_weights=False: m.attend(x)), "without=weights"),
                (with_forward(lambda m, x, cos, sin: m.attend(x)), "without=positions"),
            ]
        ),
    ],
)
def test_what_was_not_judged_is_inconclusive_until_the_step_that_it_names(module, step):
    report = audit(module, effort="quick")
    assert report.verdict == "inconclusive"
    assert all(f"--set {step}" in check.detail for check in report.undecided), report.undecided
    assert audit(module, effort="quick", settings=dict([step.split("=")])).verdict == "conforms"


def test_a_declared_architecture_is_judged_by_the_laws_and_says_so():
    report = audit(type("LinearAttention", (Kernelised,), {})(), effort="quick")
    assert report.verdict == "conforms" and "laws alone" in report.caveats[0]
    assert bound(type("FusedLinearAttention", (Bare,), {})()).formula


def test_a_block_shows_what_was_found_in_each_distinct_layer():
    [layer] = bound(probing.two_attentions).found_layers
    assert layer.name == "first, second"
    assert dict(layer.facts) == {
        "heads": "2",
        "width": "8",
        "scale": "0.3536 = 1/√width",
        "sees": "all 17 tokens tried",
        "positions": "none inside it",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "quoted", "step"),
    [
        (probing.sees_the_future, "CausalSelfAttention", "causality=never"),
        (nn.Sequential(probing.sees_the_future, nn.LayerNorm(16)), "CausalSelfAttention", "causality=never"),
        (probing.keep_mask_inverted, "keep_mask", "mask=block"),
        (probing.batch_first_ignored, "batch_first = True", "layout=sequence_first"),
        (probing.holds_model_width, "scale = 0.25", "scale=0.25"),
        (probing.config_ignored, "query_pre_attn_scalar = 16", "scale=0.353553391"),
        (probing.rotary_never_called, "rope", "rotary=unused"),
        (mutants.output_unused, "never applies", "output_projection=unused"),
        (Bare(window=3), "window = 3", "window_edge=by_mask"),
    ],
)
def test_a_broken_promise_is_quoted_with_the_setting_that_overrides_it(module, quoted, step):
    diagnosis = audit(module, effort="quick").findings[0].check.diagnosis
    assert quoted in diagnosis and f"--set {step}" in diagnosis
    assert audit(module, effort="quick", settings=dict([step.split("=")])).verdict == "conforms"


def test_the_user_gives_or_withholds_a_role():
    assert bound(probing.odd_mask).roles["mask"] == "edges"
    assert bound(probing.odd_mask, settings={"role.edges": "default"}).unexercised == ["edges"]
    deaf = with_forward(lambda m, x, edges=None: m.attend(x))
    assert bound(deaf).unexercised == ["edges"]
    assert judged(deaf, ["mha.output"], settings={"role.edges": "mask"})[1][0].status == "fail"


def test_a_layer_that_is_no_attention_is_not_condemned():
    with pytest.raises(AuditError, match="treats each token alone"):
        audit(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)))


def test_a_frozen_module_gets_lively_weights_but_keeps_its_mask():
    module = Bare(seen=nn.Parameter(torch.ones(4, 4).tril())).requires_grad_(False)
    module.q.weight.mul_(1e-3)
    enliven(module, MhaCase())
    assert module.q.weight.std() > 0.1 and module.seen.equal(torch.ones(4, 4).tril())


def test_a_shape_of_mask_that_is_ignored_does_not_decide_what_true_means():
    class OnlyThreeAxes(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(8, 24)

        def forward(self, x, mask=None):
            q, k, v = self.qkv(x).chunk(3, -1)
            scores = q @ k.mT / 8**0.5
            assert mask is None or mask.ndim > 2
            if mask is not None and mask.ndim == 3:
                scores = scores.masked_fill(mask, -torch.inf)
            return scores.softmax(-1) @ v

    report = audit(OnlyThreeAxes(), effort="quick")
    assert (report.conventions["mask"], report.verdict) == ("block", "violates")


def test_a_block_owes_the_causality_of_its_attention():
    causal = mutants.changed(correct.separate, rule=lambda _, ahead, causal: ahead <= 0)
    always = mutants.changed(causal, forward=lambda m, x: correct.Steps.forward(m, x))
    assert audit(nn.Sequential(always, mutants.OverTime()), effort="quick")["mha.causality"].status == "fail"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"heads": 3}, "does not divide"),
        ({"scale": "big"}, "positive number"),
        ({"width": 5}, "--set width=N"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(AuditError, match=words):
        audit(Fused(4, 2), settings=settings)


@pytest.mark.parametrize(("sees", "verdict"), [(0, "conforms"), (1, "violates")])
def test_options_that_it_refuses_together_are_judged_apart(sees, verdict):
    def forward(m, x, mask=None, is_causal=False):
        assert mask is None or not is_causal
        triangle = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril(sees)
        return m.attend(x, keep=triangle if is_causal else mask)

    assert audit(with_forward(forward), effort="quick").verdict == verdict


def test_the_verdict_line_owns_up_to_a_result_that_was_not_judged():
    assert bound(with_forward(lambda m, x: (m.attend(x), x))).caveats == [
        "not all that it returns was judged"
    ]
    assert bound(Bare()).caveats == []
