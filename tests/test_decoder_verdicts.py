"""Decoders that neither conform nor violate, other families of model, and the contract."""

import pytest
import torch
from torch import nn

from attnspec import AuditError, audit
from attnspec.core.trial import trial
from attnspec.decoder import DecoderCase, assert_blind
from attnspec.run.pinning import pinned_lines
from gallery import entries
from gallery.decoder import correct, leaks, probing
from gallery.judge import audit_until_failure
from gallery.reproduce import outcome
from support import bound, check_clause


class ChunksBreak(correct.Rotary):
    def visible(self, queries, keys, layer):
        return (keys <= queries)[:, -len(queries) :]


class CacheWithASecret(correct.Plain):
    def forward(self, tokens, cache=None):
        assert cache is None or cache == "ready"
        return self.run(tokens)[0]


class CacheBehindAnotherMethod(correct.Plain):
    def forward_cached(self, tokens, past):
        return self.run(tokens, past=past)


class LossForEachToken(correct.Plain):
    def forward(self, tokens, targets=None):
        logits = self.run(tokens)[0]
        return logits if targets is None else (logits, logits.gather(-1, targets[..., None]))


class StopsAtFive(correct.Plain):
    def embedded(self, tokens, positions):
        return super().embedded(tokens, positions[:, :5])


class TableShorterThanItsContext(correct.Plain):
    def __init__(self):
        super().__init__()
        self.block_size, self.places = 32, nn.Embedding(16, correct.WIDTH)


class OneSequence(correct.Plain):
    def embedded(self, tokens, positions):
        return super().embedded(tokens.view(1, tokens.size(1)), positions)


class SquareMask(correct.Plain):
    def forward(self, tokens, mask=None):
        return self.run(tokens, None if mask is None else mask.diagonal(dim1=1, dim2=2))[0]


UNDECIDED = [
    (ChunksBreak, "chunks"),
    (CacheWithASecret, "cache"),
    (CacheBehindAnotherMethod, "cache"),
    (LossForEachToken, "loss"),
    (StopsAtFive, "other_lengths"),
    (TableShorterThanItsContext, "other_lengths"),
    (OneSequence, "batches"),
    (SquareMask, "padding"),
]


@pytest.mark.parametrize(("model", "feature"), UNDECIDED)
def test_what_was_not_judged_leaves_the_offers_undecided(model, feature):
    found = check_clause(model, "contract.offers")
    assert found.status == "inconclusive" and f"--set without={feature}" in found.detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "feature"),
    [*UNDECIDED, (probing.BackwardBreaks, "gradients"), (probing.TypoInTraining, "training")],
)
def test_it_conforms_once_that_is_declared_out(model, feature):
    assert audit(model, effort="quick", settings={"without": feature}).verdict == "conforms"


class Unmasked(correct.Plain):
    def visible(self, queries, keys, layer):
        return (keys <= queries) | True


class Pooled(correct.Plain):
    def forward(self, tokens):
        return super().forward(tokens).mean(1)[:, :3]


class Translates(correct.Plain):
    def forward(self, src, tgt):
        return super().forward(tgt) + self.embed(src).mean()


class Sees(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 8, 2)

    def forward(self, pixel_values):
        return super().forward(pixel_values)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Unmasked, "bidirectional encoder.*mask is lost: pass --as decoder"),
        (Pooled, "classifier"),
        (Translates, "encoder-decoder.*tgt"),
        (Sees, "vision model"),
    ],
)
def test_another_family_is_named_and_not_judged(model, words):
    with pytest.raises(AuditError, match=words):
        bound(model)


def test_a_model_that_is_said_to_be_causal_is_held_to_it():
    assert check_clause(Unmasked, "decoder.causality", kind="decoder", effort="quick").status == "fail"
    flagged = Unmasked()
    flagged.is_causal = True
    assert check_clause(flagged, "decoder.causality", effort="quick").status == "fail"


def test_an_undeclared_model_that_is_causal_but_for_a_leak_is_judged():
    assert bound(leaks.OneAheadInTheSecondLayer).kind == "decoder"


def test_parameters_of_unknown_name_get_roles_unless_they_are_left_alone():
    assert bound(probing.OddNames).roles == {"targets": "answers", "real": "present"}
    assert bound(probing.OddNames, settings={"role.present": "default"}).unexercised == ["present"]


def test_a_declared_label_to_ignore_is_held_to():
    model = correct.Nano()
    model.ignore_index = 3
    assert check_clause(model, "decoder.ignored", effort="quick").status == "fail"
    assert (
        check_clause(model, "decoder.ignored", effort="quick", settings={"ignore_index": "-1"}).status
        == "pass"
    )


def test_smoothing_is_found_unless_the_labels_are_pinned_as_hard():
    assert bound(probing.SmoothsItsLabels).smoothing == 0.1
    assert bound(probing.SmoothsItsLabels, dtypes=("float16",)).smoothing == 0.1
    hard = {"effort": "quick", "settings": {"labels": "hard"}}
    assert check_clause(probing.SmoothsItsLabels, "decoder.loss", **hard).status == "fail"


def pinned(model):
    values = {line.key: line.value for line in pinned_lines(bound(model)) if line.key}
    return {key: x if isinstance(x, str) else ",".join(map(str, x)) for key, x in values.items()}


@pytest.mark.parametrize("model", [correct.Rotary, probing.SmallStaticCache, probing.OddNames])
def test_a_model_keeps_its_own_contract(model):
    assert check_clause(model, "contract.kept", settings=pinned(model)).status == "pass"


def test_a_pinned_contract_notices_a_lost_way_to_feed_the_cache():
    found = check_clause(probing.StepsOnly, "contract.kept", settings=pinned(correct.Rotary))
    assert found.status == "fail" and "chunks" in found.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", ["WeightsAreDetached", "LossIsDetached"])
def test_the_script_for_a_wrong_gradient_fails_on_the_fault_and_passes_on_the_twin(name):
    entry = next(entry for entry in entries("decoder") if entry.name == name)
    [check] = audit_until_failure(entry, clauses=["decoder.gradients"]).checks
    script, complaint = outcome(entry, check)
    assert script and not complaint


def test_comparing_nothing_is_no_pass():
    model, case = bound(correct.Plain), DecoderCase(length=3)
    inputs = model.inputs(case)
    logits, nowhere = model.logits(case, inputs), torch.zeros(1, 3, dtype=torch.bool)
    with trial(case) as same:
        model.assert_same(case, logits, logits, inputs, nowhere, "logits")
    with trial(case) as blind:
        assert_blind(model, case, inputs, nowhere, ~nowhere, "nothing")
    assert same.sharp is False and blind.sharp is False


def test_a_model_is_judged_by_its_sites_or_else_says_that_it_has_none():
    assert not bound(correct.Plain).caveats
    assert "laws alone" in bound(correct.Plain, settings={"architecture": "other"}).caveats[0]
