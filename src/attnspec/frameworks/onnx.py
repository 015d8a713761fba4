"""ONNX's Attention operator as NumPy functions to audit: `runtime` and `reference`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnspec.core.errors import AuditError

Array = NDArray[Any]
OPSETS = (23, 24, 25)  # those in which the operator is new or changed
INPUTS = ("Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen")
AFTER_SOFTMAX = 3  # a qk_matmul_output_mode


def runtime(opset: int = 24, external_cache: bool = False) -> Callable[..., Any]:
    """The operator as onnxruntime runs it on the CPU. Version 1.32 has kernels up to opset 24."""
    ort = imported("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # what it would log, it also raises

    def session(model: Any) -> Any:
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    return function_of(Node(session, opset), f"onnxruntime {ort.__version__}", external_cache)


def reference(opset: int = 25, external_cache: bool = False) -> Callable[..., Any]:
    """The operator as onnx's reference evaluator runs it."""
    engine = f"the reference evaluator of onnx {imported('onnx').__version__}"
    return function_of(Node(imported("onnx.reference").ReferenceEvaluator, opset), engine, external_cache)


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise AuditError(f"Auditing ONNX needs {name}, which cannot be imported: {error}") from None


class Node:
    """Runs one Attention node. Shapes are left open, so a session serves every call with its attributes."""

    def __init__(self, session_of: Callable[[Any], Any], opset: int) -> None:
        if opset not in OPSETS:
            raise AuditError(f"opset must be one of {', '.join(map(str, OPSETS))}, not {opset!r}.")
        self.onnx, self.opset = imported("onnx"), opset
        self.schema = self.onnx.defs.get_schema("Attention", opset)
        self.session = functools.lru_cache(1024)(lambda *form: session_of(self.model(*form)))

    def __call__(self, arrays: dict[str, Array | None], weights: bool, **attributes: float | None) -> Any:
        feeds = {name: x for name, x in arrays.items() if x is not None}
        given = {name: value for name, value in attributes.items() if value is not None}
        self.require_defined(feeds, given)
        dtypes = tuple((name, x.dtype) for name, x in feeds.items())
        results = self.session(dtypes, tuple(given.items()), weights).run(None, feeds)
        return (results[0], results[-1]) if weights else results[0]

    def require_defined(self, feeds: dict[str, Array], attributes: dict[str, Any]) -> None:
        """An engine may answer what the schema leaves open, and that answer is no fault."""
        known = {*self.schema.attributes, *(formal.name for formal in self.schema.inputs)}
        if unknown := sorted({*feeds, *attributes} - known):
            raise ValueError(f"opset {self.opset} has no {unknown[0]}")
        if any(feeds[name].ndim != 4 for name in "QKV"):
            raise ValueError("Q, K and V must have four axes")
        if attributes.get("scale", 0) < 0:
            raise ValueError("the operator takes the square root of the scale")
        if (mask := feeds.get("attn_mask")) is not None:
            keys = sum(feeds[name].shape[2] for name in ("past_key", "K") if name in feeds)
            if mask.dtype not in (np.bool_, feeds["Q"].dtype):
                raise ValueError("a mask is boolean or has the dtype of Q")
            if mask.shape[-1] != keys and self.opset >= 24:
                raise ValueError("the operator pads a mask's last axis, and does not broadcast it")

    def model(self, dtypes: Any, attributes: Any, weights: bool) -> Any:
        helper, dtypes = self.onnx.helper, dict(dtypes)
        present = ["present_key", "present_value"] if "past_key" in dtypes else ["", ""]
        outputs = ["Y", *present, "qk_matmul_output" if weights else ""]
        inputs = [name if name in dtypes else "" for name in INPUTS]
        for names in (inputs, outputs):
            while not names[-1]:
                names.pop()
        mode = {"qk_matmul_output_mode": AFTER_SOFTMAX} if weights else {}
        node = helper.make_node("Attention", inputs, outputs, **dict(attributes), **mode)

        def typed(names: list[str]) -> list[Any]:
            types = {n: helper.np_dtype_to_tensor_dtype(dtypes.get(n, dtypes["Q"])) for n in names if n}
            return [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()]

        graph = helper.make_graph([node], "attention", typed(inputs), typed(outputs))
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", self.opset)])


def function_of(node: Node, engine: str, external_cache: bool) -> Callable[..., Any]:
    """nonpad_kv_seqlen moves the causal corner and a subject has only one, so each cache has its function."""

    def with_past(
        Q: Array,
        K: Array,
        V: Array,
        attn_mask: Array | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        left_window_size: int = -1,
        right_window_size: int = -1,
        past_len: int = 0,
        nonpad_kv_seqlen: Array | None = None,
        return_weights: bool = False,
    ) -> Any:
        arrays = {
            "Q": Q,
            "K": K,
            "V": V,
            "attn_mask": attn_mask,
            "nonpad_kv_seqlen": as_int64(nonpad_kv_seqlen),
        }
        if past_len:
            if not 0 < past_len < K.shape[2]:
                raise ValueError("the past must be some of the keys, and leave a new one")
            arrays["past_key"], arrays["K"] = np.split(K, [past_len], axis=2)
            arrays["past_value"], arrays["V"] = np.split(V, [past_len], axis=2)
        named = attributes(is_causal, scale, softcap, left_window_size, right_window_size)
        if nonpad_kv_seqlen is not None and (
            past_len or is_causal or max(left_window_size, right_window_size) >= 0
        ):
            raise ValueError("nonpad_kv_seqlen moves the causal corner; external_cache=True checks that")
        return node(arrays, return_weights, **named)

    def with_external_cache(  # under other names, since the operator's own pin the corner to the top left
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None = None,
        causal: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        window_left: int = -1,
        window_right: int = -1,
        key_lengths: Array | None = None,
        return_weights: bool = False,
    ) -> Any:
        lengths = np.full(len(k), k.shape[2]) if key_lengths is None else key_lengths
        arrays = {"Q": q, "K": k, "V": v, "attn_mask": mask, "nonpad_kv_seqlen": as_int64(lengths)}
        return node(arrays, return_weights, **attributes(causal, scale, softcap, window_left, window_right))

    if external_cache and node.opset < 24:
        raise AuditError("An external cache needs nonpad_kv_seqlen, which is new in opset 24.")
    function: Any = with_external_cache if external_cache else with_past
    function.conversions = (
        f"Each call ran one Attention node of opset {node.opset} in {engine}.",
        "The scale and the softcap became float32 attributes, and key lengths an int64 nonpad_kv_seqlen. "
        "The weights are qk_matmul_output in mode 3.",
        "A call with no key lengths gave every sample all of its keys in nonpad_kv_seqlen."
        if external_cache
        else "An offset of n split K and V: their first n positions went in as past_key and past_value. "
        "present_key and present_value were not checked.",
    )
    return function  # type: ignore[no-any-return]


def attributes(
    causal: bool, scale: float | None, softcap: float | None, left: int, right: int
) -> dict[str, Any]:
    """None leaves an attribute at the operator's default."""
    return {
        "is_causal": 1 if causal else None,
        "scale": None if scale is None else float(scale),
        "softcap": None if softcap is None else float(softcap),
        "left_window_size": None if left == -1 else left,
        "right_window_size": None if right == -1 else right,
    }


def as_int64(lengths: Array | None) -> Array | None:
    return None if lengths is None else lengths.astype(np.int64)
