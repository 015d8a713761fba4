"""ONNX's Attention operator as a subject, and its node cases as a check of our oracle."""

import importlib
import math
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from attnspec import AuditError
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Violation
from attnspec.frameworks.onnx import INPUTS, reference, runtime
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.inputs import Inputs
from attnspec.loading.discovery import discover
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from support import bound

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

REPRODUCERS = Path(__file__).parents[1] / "field" / "reproducers"
ZEROS, IDENTITY = np.zeros((1, 1, 4, 4), np.float32), np.eye(4, dtype=np.float32)[None, None]


def fails(subject, clause, seed=0):
    subject.options = replace(subject.options, seed=seed)
    with like_a_worker():
        statuses = {check(law, subject).status for law in discover() if law.clause == clause}
    assert statuses & {"pass", "fail"}
    return "fail" in statuses


def is_still_there(fault):
    try:
        runpy.run_path(str(REPRODUCERS / f"{fault}.py"))
    except AssertionError:
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "clause", "fault"),
    [
        (runtime, "attention.offset", "onnxruntime_causal_one_query"),
        (reference, "attention.mask", "onnx_reference_causal_key_mask"),
    ],
)
def test_the_laws_find_a_fault_on_each_seed_while_its_reproducer_does(engine, clause, fault):
    subject, there = bound(engine, effort="quick"), is_still_there(fault)
    assert [fails(subject, clause, seed) for seed in range(3)] == [there] * 3
    assert not fails(subject, "attention.output")
    assert not subject.signature.unbound
    assert any("past_key" in note for note in subject.notes)


def test_an_external_cache_puts_the_corner_at_each_samples_last_key():
    subject = bound(runtime(external_cache=True), effort="quick")
    assert (subject.conventions["causal"], subject.conventions["ragged_corner"]) == ("bottom_right", "sample")
    assert not fails(subject, "attention.lengths")
    assert any("all of its keys in nonpad_kv_seqlen" in note for note in subject.notes)


@pytest.mark.parametrize("engine", [runtime, reference])
def test_a_past_moves_the_window_and_the_weights_come_back(engine):
    options = {"is_causal": True, "past_len": 2, "left_window_size": 1, "return_weights": True}
    output, weights = engine(opset=25)(ZEROS[:, :, :2], ZEROS, 2 * IDENTITY, **options)
    np.testing.assert_allclose(weights[0, 0], [[0, 0.5, 0.5, 0], [0, 0, 0.5, 0.5]])
    np.testing.assert_allclose(output, 2 * weights)


@pytest.mark.parametrize(
    ("opset", "options", "reason"),
    [
        (24, {"attn_mask": np.ones((4, 1), bool)}, "pads a mask's last axis"),
        (25, {"attn_mask": np.zeros((4, 4))}, "dtype of Q"),
        (25, {"scale": -1.0}, "square root"),
        (25, {"past_len": 4}, "leave a new one"),
        (25, {"past_len": -1}, "some of the keys"),
        (25, {"nonpad_kv_seqlen": np.array([2]), "is_causal": True}, "moves the causal corner"),
        (25, {"nonpad_kv_seqlen": np.array([2]), "right_window_size": 0}, "moves the causal corner"),
        (24, {"left_window_size": 1}, "opset 24 has no left_window_size"),
        (23, {"nonpad_kv_seqlen": np.array([2])}, "opset 23 has no nonpad_kv_seqlen"),
    ],
)
def test_a_call_that_the_operator_would_read_otherwise_is_refused(opset, options, reason):
    with pytest.raises(ValueError, match=reason):
        reference(opset)(ZEROS, ZEROS, IDENTITY, **options)


def test_one_session_serves_every_shape(monkeypatch):
    built, evaluator = [], importlib.import_module("onnx.reference").ReferenceEvaluator
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator", lambda m: built.append(m) or evaluator(m))
    attention = reference()
    for queries in (1, 2, 3):
        assert attention(ZEROS[:, :, :queries], ZEROS, IDENTITY).shape == (1, 1, queries, 4)
    assert len(built) == 1


def test_bad_targets_name_their_cause(monkeypatch):
    with pytest.raises(AuditError, match="23, 24, 25, not 22"):
        runtime(opset=22)
    with pytest.raises(AuditError, match="new in opset 24"):
        reference(opset=23, external_cache=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(AuditError, match="needs onnxruntime"):
        bound(runtime)


# Importing an operator's module registers its cases. `collect_testcases` would build every operator's.
importlib.import_module("onnx.backend.test.case.node.attention")
NODE_CASES = {
    case.name: case
    for case in onnx.backend.test.case.node._NodeTestCases
    if [node.op_type for node in case.model.graph.node] == ["Attention"]
}
# softmax_precision changes no exact value, and the bound is that of the inputs' dtype.
ATTRIBUTES = {"is_causal", "scale", "softcap", "q_num_heads", "kv_num_heads", "softmax_precision"}
ATTRIBUTES |= {"qk_matmul_output_mode", "left_window_size", "right_window_size"}
OUTPUTS = ("Y", "present_key", "present_value", "qk_matmul_output")


def tensor_of(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def read(case):
    """Its attributes, and its inputs and outputs under the schema's names, with their heads apart."""
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    slots = [*zip(INPUTS, node.input, strict=False), *zip(OUTPUTS, node.output, strict=False)]
    names = [formal for formal, actual in slots if actual]
    tensors = dict(zip(names, map(tensor_of, [*inputs, *outputs]), strict=True))
    if tensors["Q"].ndim == 3:
        for name in "QKVY":
            heads = attributes["kv_num_heads" if name in "KV" else "q_num_heads"]
            tensors[name] = tensors[name].unflatten(2, (heads, -1)).transpose(1, 2)
    return attributes, tensors


def why_inexpressible(case):
    attributes, tensors = read(case)
    if unknown := attributes.keys() - ATTRIBUTES:
        return f"the oracle has nothing for {', '.join(sorted(unknown))}"
    if "attn_mask" in tensors and tensors["attn_mask"].dtype not in (torch.bool, tensors["Q"].dtype):
        return "the schema gives no meaning to a mask of this dtype"
    return None


def expected_of(attributes, tensors, **changes):
    k, v, offset = tensors["K"], tensors["V"], None
    if "past_key" in tensors:
        k, v = torch.cat([tensors["past_key"], k], 2), torch.cat([tensors["past_value"], v], 2)
        offset = tensors["past_key"].size(2)
    hiding = {}
    if (mask := tensors.get("attn_mask")) is not None:
        role, hidden = ("mask", False) if mask.dtype == torch.bool else ("bias", -math.inf)
        mask = torch.nn.functional.pad(mask, (0, k.size(2) - mask.size(-1)), value=hidden)
        hiding[role] = mask[(None,) * (4 - mask.ndim)]
    sides = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    inputs = Inputs(
        q=tensors["Q"],
        k=k,
        v=v,
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap") or None,
        key_lengths=tensors.get("nonpad_kv_seqlen"),
        causal=bool(attributes.get("is_causal")),
        offset=offset,
        window=tuple(None if side < 0 else side for side in sides),
        **hiding,
    )
    conventions = {"grouping": "blocks", "ragged_corner": "sample", "float64_arithmetic": "float64"}
    conventions["causal"] = "bottom_right" if "nonpad_kv_seqlen" in tensors else "top_left"
    return Expected(inputs.but(**changes), conventions)


def assert_agrees(case, **changes):
    attributes, tensors = read(case)
    expected = expected_of(attributes, tensors, **changes)
    exact, mode = expected.exact, attributes.get("qk_matmul_output_mode", 0)

    def assert_rows(name, bounded):  # the bounds leave a row with no key alone, and ONNX makes it zero
        assert bounded.is_sharp()
        assert_within(tensors[name], Bounded(bounded.value, bounded.bound.where(exact.has_keys, 0.0)), name)

    assert_rows("Y", expected.output)
    if "present_key" in tensors:
        assert tensors["present_key"].equal(expected.inputs.k)
        assert tensors["present_value"].equal(expected.inputs.v)
    if (scores := tensors.get("qk_matmul_output")) is None:
        return
    if mode == 3:
        assert_rows("qk_matmul_output", expected.weights)
    elif mode == 2:
        assert scores.isneginf().equal(exact.hidden)
        assert_within(scores, Bounded(exact.shifted + exact.peak, expected.score_error).only(exact.visible))
    else:
        stage = expected if mode == 1 else expected_of(attributes, tensors, softcap=None)
        assert_within(scores, Bounded(stage.exact.capped, stage.capped_error))


@pytest.mark.parametrize("name", NODE_CASES)
def test_a_node_case_agrees_with_the_oracle(name):
    """`pytest -rs` lists the cases that the oracle cannot express."""
    if reason := why_inexpressible(NODE_CASES[name]):
        pytest.skip(f"{name}: {reason}")
    assert_agrees(NODE_CASES[name])


def test_the_oracle_expresses_nearly_every_node_case():
    left_out = {name: reason for name, case in NODE_CASES.items() if (reason := why_inexpressible(case))}
    assert len(NODE_CASES) - len(left_out) >= 85, left_out


@pytest.mark.parametrize(
    ("name", "misreading"),
    [
        ("4d_causal_bf16", {"causal": False}),
        ("4d_causal_with_past_and_present", {"offset": 0}),
        ("4d_softcap", {"softcap": None}),
        ("local_window", {"window": (3, None)}),
    ],
)
def test_a_misread_node_case_disagrees(name, misreading):
    with pytest.raises(Violation):
        assert_agrees(NODE_CASES[f"test_attention_{name}"], **misreading)
