"""What the gallery does not show: binding, diagnoses, dtypes and unknown architectures."""

import copy

import pytest
import torch
from torch import nn

from attnspec import AuditError, audit
from attnspec.core.options import DTYPES
from attnspec.impl.multihead import FusedMultiHeadAttention as Fused
from attnspec.kinds.mha.form import MAYBE_ACROSS_THE_BATCH
from gallery.mha import correct, mutants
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
        (correct.block, "the oracle judges its part attention alone"),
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


class ForgetsBatchFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


def test_attention_across_the_batch_gets_a_note_and_fails_once_the_layout_is_pinned():
    assert MAYBE_ACROSS_THE_BATCH in bound(ForgetsBatchFirst()).notes
    assert MAYBE_ACROSS_THE_BATCH not in bound(correct.torch_module).notes
    pinned = check_clause(ForgetsBatchFirst(), "mha.batch_independence", settings={"layout": "batch_first"})
    assert pinned.status == "fail"


def test_the_encoder_layers_fast_path_misreads_a_float_mask():
    (failure,) = audit(mutants.torch_encoder_layer).failures
    assert (failure.clause, failure.counterexample["case"]["mask"]) == ("mha.paths", "bias")


def test_an_unknown_architecture_conforms_on_the_laws_alone():
    unknown = mutants.changed(correct.separate, position=lambda _, q, k, v: (q.tanh(), k, v))
    report = audit(unknown, effort="quick")
    assert (report.verdict, report["mha.output"].status) == ("conforms", "inconclusive")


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
