"""The committed traces are what the derivations give today, and they hold the well-known figures."""

import json
import math

import pytest
from sympy import Float, Rational, exp, log, sqrt, sympify

from attnspec.golden.catalogue import DIRECTORY, derive_files
from attnspec.golden.trace import nearest_float


def steps(trace_id, form="exact"):
    trace = json.loads((DIRECTORY / f"{trace_id}.json").read_text(encoding="utf-8"))
    return {name: value[form] for name, value in trace["steps"].items()}


def leaves(nested):
    return [leaf for item in nested for leaf in leaves(item)] if isinstance(nested, list) else [nested]


def test_no_trace_is_stale_missing_or_surplus():
    committed = {path.name: path.read_text(encoding="utf-8") for path in DIRECTORY.glob("*.json")}
    derived = derive_files()
    differing = sorted(name for name in committed | derived if committed.get(name) != derived.get(name))
    assert not differing, "run `python -m attnspec.golden`"


@pytest.mark.parametrize("path", sorted(DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_each_expression_parses_back_to_its_decimal(path):
    trace = json.loads(path.read_text(encoding="utf-8"))
    for name, value in [*trace["inputs"].items(), *trace["steps"].items()]:
        parsed = [nearest_float(sympify(text)) for text in leaves(value["exact"])]
        assert parsed == leaves(value["decimal"]), name


def test_rounding_is_correct_just_beside_a_tie():
    tie, nudge = 1 + Rational(1, 2**53), sqrt(2) / 10**40
    assert nearest_float(tie - nudge) == 1
    assert nearest_float(tie + nudge) == math.nextafter(1, 2)
    with pytest.raises(ValueError, match="midpoint"):
        nearest_float(tie + nudge**2 * sqrt(3))


def test_a_float_cannot_enter_a_trace():
    with pytest.raises(ValueError, match="not exact"):
        nearest_float(Float(0.5) * log(2))


def test_retrieval():
    assert steps("retrieval")["weights"] == [["1/2", "1/4", "1/4"]]
    assert steps("retrieval")["output"] == [["2", "3/2"]]


def test_two_heads():
    exact = steps("two_heads")
    assert [head[0] for head in exact["weights"]] == [["4/5", "1/10", "1/10"], ["1/10", "4/5", "1/10"]]
    assert exact["concatenated"][0] == ["2", "3/5", "3/5", "2"]


def test_decoder():
    exact, decimal = steps("decoder"), steps("decoder", "decimal")
    assert exact["weights"] == [["1", "0", "0"], ["1/2", "1/2", "0"], ["2/5", "1/5", "2/5"]]
    assert exact["logits"] == [["3", "0", "-3"], ["3/4", "9/4", "-3"], ["27/10", "12/5", "-51/10"]]
    assert [round(p, 5) for p in decimal["target_probabilities"]] == [0.04731, 0.00427, 0.57431]
    assert [round(loss, 5) for loss in decimal["losses"]] == [3.05095, 5.45569, 0.55459]
    assert round(decimal["loss"], 5) == 3.02041
    assert exact["rise"] == "1/10"


def test_siglip():
    assert sympify(steps("siglip_single")["loss"]) == log(1 + exp(-2))
    assert sympify(steps("siglip_orthonormal")["loss"]) == log(2) + 2 * log(1 + exp(-10))


def test_rotary():
    assert steps("rotary_plain")["frequencies"] == ["1", "1/10", "1/100", "1/1000"]
    assert steps("rotary_ntk")["frequencies"] == ["1", "1/20", "1/400", "1/8000"]
    assert steps("rotary_yarn")["frequencies"] == ["1", "1/10", "9/1600", "1/8000"]
    assert steps("rotary_halves")["turned_q"][0] == ["1", "2", "0", "-1"]
