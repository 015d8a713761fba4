"""Named faults in the options that only attention functions have."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnspec.kinds.attention.diagnosis.faults import Slip
from attnspec.kinds.attention.inputs import Inputs, Window
from attnspec.kinds.attention.oracle import Forward


def without(option: str, diagnosis: str) -> Slip:
    return Slip(f"{option}_ignored", diagnosis, lambda _: {option: None})


def changed(option: str, diagnosis: str, change: Callable[[Any, Inputs], Any]) -> Slip:
    """`change` takes the option's value, and applies only where the option is given."""
    return Slip(
        option, diagnosis, lambda i: {} if (x := getattr(i, option)) is None else {option: change(x, i)}
    )


def widened(left: int, right: int) -> Callable[[Window, Inputs], Window]:
    return lambda w, _: (None if w[0] is None else w[0] + left, None if w[1] is None else w[1] + right)


def as_bias(inputs: Inputs) -> dict[str, Any]:
    return {} if inputs.mask is None else {"mask": None, "bias": inputs.mask.to(inputs.q.dtype)}


def either(i: Inputs) -> dict[str, Any]:
    if i.mask is None or i.padding is None:
        return {}
    return {"mask": i.mask | i.padding[:, None, None], "padding": None}


def other_corner(inputs: Inputs) -> dict[str, Any]:
    return {"offset": inputs.k.shape[2] - inputs.q.shape[2]}


def left_edge_from_top_left(i: Inputs) -> dict[str, Any]:
    if i.window is None or i.window[0] is None:
        return {}
    near = torch.arange(i.k.shape[2]) >= torch.arange(i.q.shape[2])[:, None] - i.window[0]
    return {"window": (None, i.window[1]), "mask": near[None, None] if i.mask is None else i.mask & near}


def capped(f: Forward, scores: Tensor) -> Tensor:
    cap = f.inputs.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)


def mixed(f: Forward, scores: Tensor) -> Tensor:
    return scores.masked_fill(f.hidden, -math.inf).softmax(-1).nan_to_num() @ f.v


def biased(f: Forward) -> Tensor:
    return f.products if f.bias is None else f.products + f.bias


OPTION_FAULTS = (
    Slip("always_causal", "The causal rule is applied though it is off.", lambda _: {"causal": True}),
    Slip("bottom_right", "The edge starts from the bottom right corner, not the top left.", other_corner),
    Slip("top_left", "The edge starts from the top left corner, with no offset.", lambda _: {"offset": 0}),
    Slip("uniform", "Every visible key gets the same weight.", lambda _: {"scale": 0.0, "bias": None}),
    Slip(
        "scale_value_width",
        "The scores are divided by √(value width), not √(head width).",
        lambda i: {"scale": i.v.shape[3] ** -0.5},
    ),
    changed("scale", "The sign of the scale is lost.", lambda scale, _: abs(scale)),
    changed("scale", "The scale multiplies the default scale.", lambda scale, i: scale / i.q.shape[3] ** 0.5),
    changed(
        "scale", "The scores are divided by the scale, not multiplied.", lambda scale, _: 1 / (scale or 1)
    ),
    Slip(
        "scale_padded_width",
        "The default scale uses the head width after padding to a multiple of 8.",
        lambda i: {"scale": i.scale or (math.ceil(i.q.shape[3] / 8) * 8) ** -0.5},
    ),
    Slip(
        "first_values",
        "Every sample reads the first sample's values.",
        lambda i: {"v": i.v[:1].expand_as(i.v)},
    ),
    Slip("mask_or_padding", "A key is visible if either the mask or the padding admits it.", either),
    changed("mask", "The mask is inverted.", lambda mask, _: ~mask),
    changed("mask", "The mask is transposed.", lambda mask, _: mask.mT),
    changed("mask", "Every head uses the first head's mask.", lambda mask, _: mask[:, :1]),
    changed("mask", "Every sample uses the first sample's mask.", lambda mask, _: mask[:1]),
    Slip("mask_added", "A boolean mask is added to the scores as 1 and 0.", as_bias),
    changed(
        "bias",
        "A finite bias far below zero hides its key.",
        lambda bias, _: bias.masked_fill(bias < -1e3, -math.inf),
    ),
    changed("bias", "Any non-zero bias hides its key.", lambda bias, _: (bias == 0).to(bias).log()),
    changed(
        "bias", "The bias is cast to bool, so zero hides a key.", lambda bias, _: (bias != 0).to(bias).log()
    ),
    changed(
        "bias", "The bias is not converted to base 2 with the scores.", lambda bias, _: bias * math.log(2)
    ),
    changed("padding", "Every sample uses the first sample's padding.", lambda padding, _: padding[:1]),
    changed(
        "padding",
        "The padding is reduced to a count, as if it all lay on the right.",
        lambda padding, _: torch.arange(padding.shape[1]) < padding.sum(1, keepdim=True),
    ),
    changed("bias", "The bias is cut off above zero.", lambda bias, _: bias.clamp(max=0)),
    changed("key_lengths", "Every sample uses the longest length.", lambda n, _: n.max().expand_as(n)),
    without("key_lengths", "The lengths of the keys are not applied."),
    changed("key_lengths", "The key just past each sample's length is visible.", lambda n, _: n + 1),
    without("window", "The window is not applied."),
    changed("window", "The window reaches one key too far back.", widened(1, 0)),
    changed("window", "The window lacks its leftmost key.", widened(-1, 0)),
    changed("window", "The window reaches one key too far ahead.", widened(0, 1)),
    changed("window", "The window lacks its rightmost key.", widened(0, -1)),
    changed("window", "The window's sides are swapped.", lambda window, _: window[::-1]),
    Slip("window", "The window's left edge counts from the top left corner.", left_edge_from_top_left),
    without("softcap", "The cap is not applied."),
    changed("softcap", "The cap comes before the scale.", lambda cap, i: cap * abs(i.effective_scale) or cap),
    Slip("cap_after_bias", "The cap squeezes the bias too.", result=lambda f: mixed(f, capped(f, biased(f)))),
    Slip(
        "cap_after_mask",
        "The cap comes after the mask, which turns -inf into a finite score.",
        result=lambda f: capped(f, biased(f).masked_fill(f.hidden, -math.inf)).softmax(-1) @ f.v,
    ),
    without("sinks", "The sinks are not applied."),
    changed("sinks", "The sink is counted twice.", lambda sinks, _: sinks.double() + math.log(2)),
    changed(
        "sinks", "The sink is multiplied by the scale.", lambda sinks, i: sinks.double() * i.effective_scale
    ),
    Slip("zeros", "The output is zero.", result=lambda f: torch.zeros_like(f.output)),
)
