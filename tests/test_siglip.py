"""Each SigLIP clause fails on a loss that breaks it, and right losses conform however they are written."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnspec
from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.impl.attention import attention
from attnspec.impl.decoder import Decoder
from attnspec.impl.multihead import FusedMultiHeadAttention
from attnspec.impl.siglip import SigLIPLoss
from attnspec.kinds.siglip.bounds import Expected
from attnspec.kinds.siglip.probing import resembles
from attnspec.loading.discovery import discover
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.siglip import SiglipCase
from gallery.siglip import correct, faulty, probing
from gallery.siglip.correct import Anonymous, logits_of, terms, total

FAULTY = {
    "siglip.loss": faulty.mean_over_pairs,
    "siglip.swap": faulty.upper_triangle,
    "siglip.permutation": lambda x, y, t, b: terms(logits_of(x, y, t, b))[:2, :2].sum() / len(x),
    "siglip.label_flip": faulty.matches_twice,
    "siglip.row_length": faulty.large_guard,
    "siglip.normalise_switch": probing.switch_ignored,
    "siglip.tower_gradients": faulty.lengths_detached,
    "siglip.temperature_gradient": faulty.temperature_detached,
    "siglip.bias_gradient": faulty.bias_gradient_doubled,
    "siglip.chunks": faulty.tail_dropped,
    "siglip.chunk_size": faulty.mean_of_chunk_means,
    "siglip.tiny_loss": faulty.matches_subtracted,
    "siglip.training": faulty.StartsFromZero(),
    "siglip.traces": faulty.bias_ignored,
}


def checks_of(name, loss):
    with like_a_worker():
        subject = bind(loss, Options())
        return [check(law, subject) for law in discover() if law.clause == name]


@pytest.mark.parametrize(
    ("loss", "temperature", "normalisation"),
    [
        (correct.dense, "log", "inside"),
        (correct.cross_entropy_of_unit_rows, "linear", "caller"),
        (correct.guarded_and_corrected, "linear", "inside"),
        (Anonymous(), "linear", "inside"),
    ],
)
def test_conventions_are_detected(loss, temperature, normalisation):
    found = bind(loss, Options()).conventions
    assert (found["temperature"], found["normalisation"]) == (temperature, normalisation)


@pytest.mark.parametrize("name", FAULTY)
def test_a_clause_objects_to_a_loss_that_breaks_it(name):
    status = "fail" if clauses()[name].level == "MUST" else "hazard"
    assert [result.status for result in checks_of(name, FAULTY[name])] == [status]


def test_every_clause_for_one_process_has_a_loss_that_breaks_it():
    assert set(FAULTY) == {
        law.clause for law in discover() if law.kind == "siglip" and "rank" not in law.name
    }


def test_a_collapsing_start_gets_the_papers_as_its_remedy():
    (result,) = checks_of("siglip.training", faulty.StartsFromZero())
    assert "b = -10" in result.diagnosis


def test_an_underflowing_sigmoid_is_named_and_float64_is_not_cleared():
    diagnosis = attnspec.audit(faulty.log_of_sigmoid, effort="quick").failures[0].diagnosis
    assert "sigmoid underflows" in diagnosis and "not float64" not in diagnosis


def test_the_oracles_block_size_changes_neither_values_nor_bounds():
    loss = bind(correct.dense, Options())
    batch = loss.batch(SiglipCase(n=17, width=5, rows="matched", t=3.0, bias=-1.0))
    both = (Expected(batch, loss.conventions, block) for block in (17, 5))
    whole, cut = ({"loss": expected.loss, **expected.gradients()} for expected in both)
    for name in whole:
        torch.testing.assert_close(vars(cut[name]), vars(whole[name]), rtol=1e-10, atol=0)


def test_the_chunked_form_holds_one_block_in_both_passes():
    sizes = []
    x, y = (torch.randn(50, 2, requires_grad=True) for _ in range(2))
    loss = SigLIPLoss(chunk_size=16)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        value = loss(x, y)
        assert max(sizes) == x.numel()  # no block outlives the forward pass
        value.backward()
    assert max(sizes) == 16**2


def test_a_chunk_size_may_be_a_required_argument():
    def loss(x, y, t, b, chunk_size):
        return correct.in_strips(x, y, t, b, chunk_size)

    assert resembles(loss)
    assert [result.status for result in checks_of("siglip.chunk_size", loss)] == ["pass"]


def test_a_loss_that_works_pair_by_pair_is_spared_large_batches():
    def loss(x, y, t, b):
        return sum(row[j] for row in terms(logits_of(x, y, t, b)) for j in range(len(y))) / len(x)

    assert bind(loss, Options()).limits.most_work < 64**2 < bind(correct.dense, Options()).limits.most_work


@pytest.mark.slow
def test_the_loss_inside_a_transformers_model_conforms():
    transformers = pytest.importorskip("transformers")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=tower, vision_config=tower))
    report = attnspec.assert_conforms(model)
    assert (report.kind, report.conventions["temperature"]) == ("siglip", "log")
    assert isinstance(model.text_model, transformers.SiglipTextModel)


def test_the_module_that_was_handed_over_keeps_its_scalars():
    module = Anonymous()
    assert "`second` and the bias is `first`" in bind(module, Options()).notes[0]
    assert (module.first.item(), module.second.item(), module.guard) == (-10, 10, 1e-8)


def test_other_kinds_are_not_claimed():
    others = [attention, F.scaled_dot_product_attention, lambda a, b, c, scale, bias: a, Decoder()]
    assert not any(map(resembles, [*others, FusedMultiHeadAttention(4, 2), nn.MultiheadAttention(4, 2)]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda image, text: total(image @ text.T), "Cannot find the loss's temperature and bias"),
        (lambda x, y, t, b: math.sqrt(-1), "took none of the .* math domain error"),
        (lambda x, y, t, b: terms(logits_of(x, y, t, b)), "not a loss"),
    ],
)
def test_a_target_that_cannot_be_audited_says_why(loss, message):
    with pytest.raises(AuditError, match=message):
        attnspec.audit(loss)
