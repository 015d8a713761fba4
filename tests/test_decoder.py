"""What the gallery does not show: which clause fails, the layer named, conventions, ports and bad input."""

import copy

import pytest
import torch
from torch import nn

from attnspec import AuditError, audit
from attnspec.core.options import DTYPES
from attnspec.decoder import DecoderCase
from attnspec.diagnose.grouping import diagnose
from attnspec.impl.decoder import Decoder
from attnspec.loading.discovery import discover
from attnspec.run.inline import like_a_worker
from gallery.decoder import correct, leaks, losses, positions
from support import bound, check_clause

BREAKS = {
    "decoder.causality": leaks.FaintLeak,
    "decoder.prefix": leaks.ScaledByLength,
    "decoder.reach": leaks.SeesOnlyItself,
    "decoder.batch": leaks.NormalisedOverTheBatch,
    "decoder.repeatable": leaks.DropoutInEval,
    "decoder.padding": positions.PositionsFromThePad,
    "decoder.packing": leaks.DocumentsOfTheFirstRow,
    "decoder.cache": positions.CacheIsNeverRead,
    "decoder.loss": losses.NoLogSoftmax,
    "decoder.ignored": losses.CountsIgnoredLabels,
}


@pytest.mark.parametrize("clause", BREAKS)
def test_each_clause_fails_on_its_fault_and_passes_on_the_twin(clause):
    assert check_clause(BREAKS[clause], clause, effort="quick").status == "fail"
    assert check_clause(BREAKS[clause].__base__, clause, effort="quick").status == "pass"


@pytest.mark.parametrize(
    ("model", "layer"), [(leaks.OneAheadInTheSecondLayer, "blocks.1.out"), (leaks.FaintLeak, "blocks.0.out")]
)
def test_the_first_layer_that_leaks_is_named(model, layer):
    assert layer in check_clause(model, "decoder.causality", effort="quick").diagnosis


class RotationRestarts(correct.Rotary):
    def positions(self, keys, real, start):
        return super().positions(keys, real, start) - start


class SecondLayerForgets(correct.Rotary):
    def visible(self, queries, keys, layer):
        return (keys <= queries) & ((keys >= queries[0]) | (layer == 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "clause", "words"),
    [
        (positions.IgnoresPadding, "padding", "The padding mask hides nothing"),
        (positions.PositionsFromThePad, "padding", "as when positions count it"),
        (positions.PositionsRestartInTheCache, "cache", "Positions do not advance"),
        (RotationRestarts, "cache", "Positions do not advance"),
        (SecondLayerForgets, "cache", "the first layer to go wrong is blocks.1.out"),
        (positions.StepsForgetPadding, "cache", "a single step sees the padding"),
        (positions.StepsOutgrowTheWindow, "cache", "length > 12"),
        (leaks.DocumentsOfTheFirstRow, "packing", "the first row's documents"),
    ],
)
def test_a_cause_is_named_only_if_it_fits(model, clause, words):
    failure = check_clause(model, f"decoder.{clause}", effort="quick")
    with like_a_worker():
        (finding,) = diagnose([failure], discover(), bound(model))
    assert words in finding.diagnosis


@pytest.mark.parametrize("model", [Decoder, correct.CentredScores, correct.Experts])
def test_a_right_model_conforms_in_every_dtype(model):
    assert audit(model, dtypes=DTYPES, effort="quick").verdict == "conforms"


class Renamed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, tokens):
        return self.inner(tokens)["logits"]


@pytest.mark.parametrize("wrap", [lambda model: model, Renamed], ids=["same names", "other names"])
def test_a_wrong_rotary_base_shows_against_the_original_alone(wrap):
    torch.manual_seed(0)
    original = correct.Rotary()
    port = copy.deepcopy(original)
    assert check_clause(wrap(port), "decoder.against", against=original).status == "pass"
    port.base = 500_000
    found = check_clause(wrap(port), "decoder.against", against=original)
    assert found.status == "fail" and "blocks.0.out" in found.diagnosis
    assert check_clause(wrap(port), "decoder.causality", effort="quick").status == "pass"


class LastLogitsOnly(positions.PositionsRestartInTheCache):
    def forward(self, tokens, start_pos):
        return super().forward(tokens, start_pos)[:, -1]


def test_a_model_that_only_ever_gives_its_last_logits_is_judged():
    checks = audit(LastLogitsOnly, effort="quick").checks
    assert [check.clause for check in checks if check.status == "fail"] == ["decoder.cache"]


@pytest.mark.parametrize(
    ("model", "conventions"),
    [
        (correct.Nano, {"logits": "all_with_targets", "targets": "aligned", "loss": "cross_entropy"}),
        (correct.Rotary, {"targets": "shifted_inside", "padding_mask": "keep", "cached_mask": "whole"}),
        (correct.Experts, {"loss": "with_auxiliary"}),
    ],
)
def test_conventions_are_found(model, conventions):
    assert conventions.items() <= bound(model).conventions.items()


def test_lengths_reach_the_context_limit_or_the_cap():
    assert bound(correct.Plain).limits.sizes["length"][-1] == correct.CONTEXT
    assert bound(correct.Rotary, settings={"length": "1500"}).limits.sizes["length"][-1] == 1500


def test_a_short_input_is_split_in_every_way():
    assert len({tuple(edges) for edges in DecoderCase(split="every", length=5).splits()}) == 2**4


def test_a_leak_behind_a_zero_weight_is_found_and_the_original_is_untouched():
    model = leaks.OneAheadInTheSecondLayer()
    nn.init.zeros_(model.blocks[1].out.weight)
    assert check_clause(model, "decoder.causality", effort="quick").status == "fail"
    assert (
        check_clause(model, "decoder.causality", effort="quick", settings={"weights": "real"}).status
        == "pass"
    )
    assert model.training and not model.blocks[1].out.weight.any()


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (nn.Linear(4, 4), {}, "Wrap it"),
        (Decoder, {"length": 1}, "2 or more"),
        (Decoder, {"weights": "trained"}, "Choose from: random, real"),
        (Decoder, {"ignore_index": "pad"}, "whole number"),
    ],
)
def test_bad_input_is_refused(model, settings, message):
    with pytest.raises(AuditError, match=message):
        audit(model, kind="decoder", settings=settings)
