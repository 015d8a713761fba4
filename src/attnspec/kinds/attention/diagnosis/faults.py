"""The named faults: each is a wrong way to compute attention, with the words that explain it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Forward


@dataclass(frozen=True)
class Slip:
    """A fault as a change to the oracle, so that functions and modules can both be tried for it."""

    name: str
    diagnosis: str
    changes: Callable[[Inputs], dict[str, Any]] = lambda _: {}  # to the inputs of right attention
    result: Callable[[Forward], Tensor] = lambda forward: forward.output  # from its intermediates

    def output(self, inputs: Inputs, conventions: Mapping[str, str]) -> Tensor | None:
        """(B, H, L, Dv), or None where these shapes leave no room for the fault."""
        try:
            return self.result(Forward(inputs.but(**self.changes(inputs)), conventions))
        except (RuntimeError, ZeroDivisionError):
            return None


def scaled(name: str, wrong: str, scale: Callable[[int, int], float]) -> Slip:
    """`scale` takes the head count and the head width."""
    diagnosis = f"The scores are {wrong}."
    return Slip(name, diagnosis, lambda i: {"scale": scale(i.q.shape[1], i.q.shape[3])})


def scores(f: Forward) -> Tensor:
    return f.shifted + f.peak


def unmasked(f: Forward) -> Tensor:
    return f.capped if f.bias is None else f.capped + f.bias


def resplit(x: Tensor) -> Tensor:
    return x.transpose(1, 2).reshape(x.shape)


def remerged(x: Tensor) -> Tensor:
    return x.reshape(x.transpose(1, 2).shape).transpose(1, 2)


def edge(diagonal: int) -> Callable[[Inputs], dict[str, Any]]:
    return lambda inputs: {"offset": (inputs.offset or 0) + diagonal}


def strictly_past(i: Inputs) -> dict[str, Any]:
    """The first query keeps its key, which is how people avoid an empty row."""
    last = (torch.arange(i.q.shape[2])[:, None] + (i.offset or 0) - 1).clamp(min=0)
    seen = (torch.arange(i.k.shape[2]) <= last)[None, None]
    return {"mask": seen if i.mask is None else i.mask & seen} if i.causal else {}


def cycled(kv: Tensor, heads: int) -> Tensor:
    return kv.repeat(1, heads // kv.shape[1], 1, 1)


def in_blocks(kv: Tensor, heads: int) -> Tensor:
    return kv.repeat_interleave(heads // kv.shape[1], 1)


def regrouped(
    keys: Callable[[Tensor, int], Tensor], values: Callable[[Tensor, int], Tensor]
) -> Callable[[Inputs], dict[str, Any]]:
    return lambda i: {"k": keys(i.k, i.q.shape[1]), "v": values(i.v, i.q.shape[1])}


FAULTS = (
    scaled("no_scale", "not scaled by 1/√(head width)", lambda h, d: 1.0),
    scaled("scale_without_root", "divided by the head width, not by its square root", lambda h, d: 1 / d),
    scaled("scale_model_width", "divided by √(model width), not √(head width)", lambda h, d: (h * d) ** -0.5),
    scaled("scale_model_width_without_root", "divided by the model width", lambda h, d: 1 / (h * d)),
    scaled("scale_head_count", "divided by √(head count), not √(head width)", lambda h, d: h**-0.5),
    scaled("scale_inverted", "multiplied by √(head width), not divided by it", lambda h, d: math.sqrt(d)),
    scaled("scale_ignored", "divided by √(head width), whatever scale was asked for", lambda h, d: d**-0.5),
    Slip("scale_twice", "The scale is applied twice.", lambda i: {"scale": i.effective_scale**2}),
    Slip(
        "scale_length",
        "The scores are divided by √(sequence length), not √(head width).",
        lambda i: {"scale": i.k.shape[2] ** -0.5},
    ),
    Slip(
        "scale_after_softmax",
        "The scale is applied after the softmax, not before it.",
        result=lambda f: (scores(f) / f.inputs.effective_scale).softmax(-1) @ f.v * f.inputs.effective_scale,
    ),
    Slip(
        "merged_without_transpose",
        "The heads are merged by a reshape with no transpose, which mixes positions with heads.",
        result=lambda f: remerged(f.output),
    ),
    Slip(
        "split_without_transpose",
        "The heads are split by a reshape with no transpose, which mixes positions with heads.",
        lambda i: {"q": resplit(i.q), "k": resplit(i.k), "v": resplit(i.v)},
    ),
    Slip(
        "never_transposed",
        "The heads are split and merged by reshapes with no transpose, which mixes positions with heads.",
        lambda i: {"q": resplit(i.q), "k": resplit(i.k), "v": resplit(i.v)},
        lambda f: remerged(f.output),
    ),
    Slip(
        "keys_reshaped",
        "The keys are reshaped where they should be transposed.",
        lambda i: {"k": i.k.reshape(i.k.mT.shape).mT},
    ),
    Slip(
        "softmax_over_queries",
        "The softmax runs over the queries, not over the keys.",
        result=lambda f: scores(f).softmax(-2).nan_to_num() @ f.v,
    ),
    Slip(
        "softmax_over_heads",
        "The softmax runs over the heads, not over the keys.",
        result=lambda f: scores(f).softmax(1).nan_to_num() @ f.v,
    ),
    Slip(
        "softmax_twice",
        "The softmax is applied twice.",
        result=lambda f: f.weights.masked_fill(f.hidden, -math.inf).softmax(-1) @ f.v,
    ),
    Slip("weights_transposed", "The weights are transposed.", result=lambda f: f.weights.mT @ f.v),
    Slip(
        "masked_after_softmax",
        "Hidden keys are zeroed after the softmax, so they still count in its sum.",
        result=lambda f: (unmasked(f).softmax(-1) * f.visible) @ f.v,
    ),
    Slip(
        "masked_with_zero",
        "Hidden scores are set to 0, not to -inf.",
        result=lambda f: (unmasked(f) * f.visible).softmax(-1) @ f.v,
    ),
    Slip("keys_and_values_swapped", "The keys and values are swapped.", lambda i: {"k": i.v, "v": i.k}),
    Slip("causal_ignored", "The causal rule is not applied.", lambda _: {"causal": False}),
    Slip("mask_ignored", "The mask is not applied.", lambda _: {"mask": None, "bias": None}),
    Slip("padding_ignored", "The padding is not applied.", lambda _: {"padding": None}),
    Slip("edge_too_late", "The edge is off by one: query i also sees key i+1.", edge(1)),
    Slip("edge_too_early", "The edge is off by one: no query sees its own key.", edge(-1)),
    Slip(
        "edge_too_early_but_first",
        "The edge is off by one: only the first query sees its own key.",
        strictly_past,
    ),
    Slip(
        "bias_scaled",
        "The bias is added before the scale, which shrinks it too.",
        lambda i: {"bias": None if i.bias is None else i.bias * i.effective_scale},
    ),
    Slip(
        "bias_negated",
        "The bias has the wrong sign.",
        lambda i: {"bias": None if i.bias is None else torch.neg(i.bias)},
    ),
    Slip("heads_cycled", "KV heads are shared as 0,1,0,1, not as 0,0,1,1.", regrouped(cycled, cycled)),
    Slip("keys_cycled", "Keys are shared as 0,1,0,1, but values as 0,0,1,1.", regrouped(cycled, in_blocks)),
    Slip("values_cycled", "Values are shared as 0,1,0,1, but keys as 0,0,1,1.", regrouped(in_blocks, cycled)),
)

# Rotary faults lie before attention, so each diagnosis stands with the fields of `Rotary` that it changes.
ROTARY_FAULTS: dict[str, dict[str, str]] = {
    "Only one of q and k is rotated.": {"turns": "q"},
    "The values are rotated along with q and k.": {"turns": "qkv"},
    "The rotation follows the head index, not the position.": {"flaw": "by_head"},
    "The rotation pairs channels one way and lays out its angles the other way.": {"flaw": "mixed_pairing"},
    "The rotation lacks its minus sign.": {"flaw": "unsigned"},
}
