"""The documented conventions of well-known attention APIs; `docs/conventions.md` gives the sources."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from attnspec.infer.signatures import REQUIRED


@dataclass(frozen=True)
class Api:
    parameters: Mapping[str, Any]  # with their defaults, for a subject that only forwards **kwargs
    marks: str  # the names that tell its signature from a homemade one
    pins: Mapping[str, str]
    needs: int = 1  # marks in a signature that copies it
    anchor: str | None = None  # a mark without which the others prove nothing
    # An option and a feature that have no one meaning together, and why.
    unspecified: Mapping[tuple[str, str], str] = field(default_factory=dict)


def required(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), REQUIRED)


MASKS = {"mask": "keep", "float_mask": "additive"}
HEADS = {"grouping": "blocks", "dropout_heads": "independent"}
CORNERS = "sdpa starts from the top left and flash from the bottom right, unless there is one query"
APIS = {
    "torch": Api(
        required("query key value")
        | {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False},
        marks="attn_mask is_causal enable_gqa",
        pins={"layout": "BHLD", "output_layout": "BHLD", "causal": "top_left", **MASKS, **HEADS},
    ),
    "flash-attn": Api(
        required("q k v")
        | {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1)}
        | {"softcap": 0.0, "return_attn_probs": False},
        marks="softmax_scale window_size alibi_slopes return_attn_probs cu_seqlens_q",
        needs=2,
        pins={"layout": "BLHD", "output_layout": "BLHD", "causal": "bottom_right", **HEADS}
        | {"ragged_corner": "sample"},
    ),
    "xformers": Api(
        required("query key value") | {"attn_bias": None, "p": 0.0, "scale": None},
        marks="attn_bias p op",
        needs=2,
        pins={"layout": "BLHD", "output_layout": "BLHD", **HEADS},
    ),
    "jax": Api(
        required("query key value")
        | {"bias": None, "mask": None, "scale": None, "is_causal": False, "local_window_size": None}
        | {"query_seq_lengths": None, "key_value_seq_lengths": None},
        marks="is_causal local_window_size query_seq_lengths key_value_seq_lengths",
        pins={"layout": "BLHD", "output_layout": "BLHD", "causal": "top_left", "mask": "keep", **HEADS}
        | {"window_edge": "inclusive", "window_reach": "both"},
    ),
    "onnx": Api(
        required("Q K V") | {"attn_mask": None, "is_causal": 0, "scale": None, "softcap": 0.0},
        marks="attn_mask is_causal q_num_heads kv_num_heads nonpad_kv_seqlen",
        pins={"layout": "BHLD", "output_layout": "BHLD", "causal": "top_left", **MASKS, **HEADS},
    ),
    "transformers": Api(
        required("module query key value attention_mask") | {"scaling": None, "dropout": 0.0},
        marks="module attention_mask scaling",
        needs=3,
        pins={"layout": "BHLD", "output_layout": "BLHD", "causal": "bottom_right", **MASKS, **HEADS},
        unspecified={
            ("causal", "mask"): "a mask replaces is_causal",
            **dict.fromkeys(product(("causal", "window"), ("chunk", "more_queries")), CORNERS),
        },
    ),
    # Not a function, but its names are borrowed often, with the opposite polarity.
    "torch.nn.MultiheadAttention": Api(
        {}, marks="attn_mask key_padding_mask need_weights", pins={"mask": "block"}, anchor="attn_mask"
    ),
}


def apis_like(parameters: Collection[str]) -> list[str]:
    """The APIs that a signature copies best."""
    shared = {name: len(set(api.marks.split()) & set(parameters)) for name, api in APIS.items()}
    anchored = [name for name, api in APIS.items() if api.anchor in (None, *parameters)]
    enough = {name: shared[name] for name in anchored if shared[name] >= APIS[name].needs}
    return [name for name, count in enough.items() if count == max(enough.values())]


def agreed_pins(apis: list[str]) -> dict[str, str]:
    pins = APIS[apis[0]].pins.items() if apis else ()
    return {name: value for name, value in pins if all(APIS[api].pins.get(name) == value for api in apis)}
