"""Findings name their cause or their boundary, and one bug is one finding."""

import pytest

from attnspec.diagnose.grouping import diagnose
from attnspec.loading.discovery import laws_for
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from gallery import entries
from gallery.diagnoses import LABELS, Label
from gallery.judge import bound


def diagnosed(kind, name, *clauses, effort="quick"):
    """The first failure of each clause, diagnosed together."""
    subject = bound(next(entry for entry in entries(kind) if entry.name == name), effort=effort)
    laws = laws_for(kind)
    with like_a_worker():
        chosen = [[law for law in laws if law.clause == f"{kind}.{clause}"] for clause in clauses]
        failures = [next(c for law in some if (c := check(law, subject)).counterexample) for some in chosen]
        return diagnose(failures, laws, subject)


@pytest.mark.parametrize(
    ("kind", "name", "clause", "words"),
    [
        ("mha", "rootless", "output", "divided by the head width, not by its square root"),
        ("attention", "sees_one_ahead", "causal_edge", "query i also sees key i+1"),
        ("attention", "blind_to_itself", "output", "only the first query sees its own key"),
        ("attention", "groups_in_a_cycle", "grouping", "shared as 0,1,0,1"),
        ("siglip", "mean_over_pairs", "loss", "divided by n²"),
        ("attention", "tail_tile_dropped", "tiles", "keys > 64; keys not a multiple of 64"),
        ("attention", "keys_detached", "gradients", "forward pass is right. No gradient flows into k."),
        ("attention", "weights_in_bfloat16", "output", "The weights pass through bfloat16."),
        ("attention", "dropout_not_rescaled", "dropout", "not scaled up"),
        ("attention", "scale_sticks", "stateless", "depends on an earlier call"),
        ("attention", "q_scaled_in_place", "inputs_unchanged", "It writes into q"),
        ("attention", "empty_row_is_nan", "empty_rows", "A row with no visible key is NaN."),
        ("attention", "scores_clamped", "tiles", "clamped to ±50"),
        ("attention", "softmax_unstabilised", "bias", "No maximum is subtracted"),
        ("attention", "upstream_assumed_packed", "strides", "(upstream "),
        ("decoder", "ShiftedTwice", "loss", "shifted twice"),
    ],
)
def test_a_fault_is_named(kind, name, clause, words):
    (failure,) = diagnosed(kind, name, clause)
    assert words in failure.diagnosis
    assert LABELS[kind, name].grade(failure.diagnosis) == "right"


def test_one_bug_is_one_finding():
    failures = diagnosed("attention", "sees_one_ahead", "causality", "causal_edge", "output")
    assert [failure.same_cause_as for failure in failures].count(None) == 1


def test_a_boundary_holds_every_failure_with_the_same_cause():
    name = "float16_through_bfloat16"
    first, *_ = failures = diagnosed("attention", name, "output", "grouping", effort="standard")
    assert [failure.same_cause_as for failure in failures].count(None) == 1
    assert "pass through bfloat16" in first.diagnosis and "keys" not in first.diagnosis


def test_each_trigger_of_a_fault_gets_a_boundary_that_allows_for_the_other():
    sinks, tiles = diagnosed("attention", "splits_merged_in_base_two", "sinks", "tiles")
    assert "sinks" in sinks.diagnosis and "keys > 48 (other findings aside)" in tiles.diagnosis


@pytest.mark.parametrize("kind", ["attention", "mha", "decoder", "siglip"])
def test_every_fault_has_a_label(kind):
    assert {name for of, name in LABELS if of == kind} == {e.name for e in entries(kind) if e.fault}


def test_a_cause_that_the_label_does_not_admit_is_wrong():
    label = Label(cause="inverted", trigger="a mask", place="forward pass")
    assert label.grade("The mask is inverted.") == label.grade("It fails only with a mask.") == "right"
    assert label.grade("The forward pass is right.") == label.grade(None) == "uninformative"
    assert label.grade("The mask is transposed. It fails only with a mask.") == "wrong"
