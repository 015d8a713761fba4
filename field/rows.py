"""What is audited, and the faults that are known in it."""

import ast
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Fault:
    name: str  # of its reproducer
    shown_by: Callable[[dict[str, Any]], Any] | None = None  # tells its cases; None if no clause reaches it
    raises: str = "AssertionError"  # in its reproducer

    @property
    def script(self) -> Path:
        return Path(__file__).with_name("reproducers") / f"{self.name}.py"

    @property
    def summary(self) -> str:
        docstring = ast.get_docstring(ast.parse(self.script.read_text(encoding="utf-8")))
        return " ".join(str(docstring).split())

    def explains(self, check: dict[str, Any]) -> bool:
        case = (check["counterexample"] or {}).get("case", {})  # it leaves out fields at their defaults
        return bool(self.shown_by and self.shown_by(defaultdict(lambda: None, case, clause=check["clause"])))


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    target: str
    packages: tuple[str, ...] = ("torch",)
    faults: tuple[Fault, ...] = ()
    in_check: bool = True


def causal_with_a_key_mask(case: dict[str, Any]) -> bool:
    axes = [case[f"{name}_axes"] or "L" for name in ("mask", "bias") if case[name]]
    return case["causal"] and any("L" not in names for names in axes)


def with_a_boolean_mask(case: dict[str, Any]) -> bool:
    return (case["mask"] or case["trace"] == "masked") and not case["mask_encoding"]


ROWS = [
    Row(
        "sdpa",
        "torch SDPA, default CPU backend",
        "torch.nn.functional:scaled_dot_product_attention",
        faults=(
            Fault(
                "sdpa_causal_nonpositive_scale",
                lambda case: case["causal"] and case["scale"] is not None and case["scale"] <= 0,
            ),
            Fault("sdpa_backward_under_large_mask", lambda case: case["bias"] == "sunken" and case["grad"]),
            Fault(
                "sdpa_float32_mask_on_float64",
                lambda case: case["dtype"] == "float64" and case["float32_bias"],
            ),
        ),
    ),
    Row("sdpa-math", "torch SDPA, math backend", "field.torch_subjects:sdpa_math"),
    Row("flex", "flex_attention", "field.torch_subjects:flex"),
    Row(
        "flex-compiled",
        "flex_attention under torch.compile",
        "field.torch_subjects:flex(compiled=True)",
        in_check=False,  # it takes minutes of a C++ compiler
    ),
    Row("multihead", "nn.MultiheadAttention", "torch.nn:MultiheadAttention(32, 4)"),
    Row(
        "encoder-layer",
        "nn.TransformerEncoderLayer",
        "torch.nn:TransformerEncoderLayer(32, 4, 64, batch_first=True)",
        faults=(
            Fault(
                "encoder_layer_float_mask",
                lambda case: case["clause"] == "mha.paths" and case["mask"] == "bias",
            ),
        ),
    ),
    Row(
        "jax",
        "JAX dot_product_attention",
        "jax.nn:dot_product_attention",
        ("jax",),
        faults=(Fault("jax_residual_has_no_gradient", lambda case: case["clause"] == "contract.usual"),),
    ),
    Row(
        "onnxruntime",
        "ONNX Attention, onnxruntime",
        "attnspec.frameworks.onnx:runtime",
        ("onnxruntime",),
        faults=(
            Fault(
                "onnxruntime_causal_one_query",
                lambda case: case["causal"] and case["offset"] and case["queries"] == 1,
            ),
            Fault("onnxruntime_refuses_key_mask", raises="onnxruntime.capi"),
        ),
    ),
    Row(
        "onnx-reference",
        "ONNX Attention, reference evaluator",
        "attnspec.frameworks.onnx:reference",
        ("onnx",),
        faults=(
            Fault("onnx_reference_causal_key_mask", causal_with_a_key_mask),
            Fault("onnx_reference_causal_one_axis_mask", raises="ValueError"),
            Fault("onnx_reference_opset_23_pads_mask"),
            Fault("onnx_reference_raw_scores_capped"),
        ),
    ),
    Row(
        "eager",
        "transformers, Llama's eager attention",
        "transformers.models.llama.modeling_llama:eager_attention_forward",
        ("transformers", "torch"),
        faults=(
            Fault(
                "transformers_eager_adds_boolean_mask",
                with_a_boolean_mask,
            ),
        ),
    ),
    Row(
        "llama", "transformers, a tiny Llama", "field.transformers_subjects:llama", ("transformers", "torch")
    ),
    Row(
        "siglip",
        "transformers, SiglipModel's loss",
        "field.transformers_subjects:siglip",
        ("transformers", "torch"),
    ),
    Row("open-clip", "open_clip's SigLipLoss", "open_clip.loss:SigLipLoss", ("open_clip_torch", "torch")),
]
