"""How those options are passed whose argument is more than their field of `Inputs`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from attnspec.core.choices import Conventions
from attnspec.core.errors import Rejected
from attnspec.core.reasons import absent
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.layouts import arrange_mask, with_axes

if TYPE_CHECKING:
    from attnspec.kinds.attention.signature import Signature

Arguments = dict[str, Any]  # by role
Spell = Callable[[Inputs, "Signature", Conventions], Arguments]


def causal(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    is_told = "causal" in signature.roles or conventions["causality"] != "always"
    return {"causal": True} if inputs.causal and is_told else {}


def dropout(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    if not inputs.dropout:
        return {}
    return {"dropout": nn.Dropout(inputs.dropout) if conventions["dropout"] == "layer" else inputs.dropout}


def padding(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    return {} if inputs.padding is None else {"padding": inputs.padding ^ (conventions["padding"] == "block")}


def over_scores(x: Tensor, axes: str, inputs: Inputs, conventions: Conventions) -> Tensor:
    layout = with_axes(conventions["layout"], inputs.form.axes)
    if "T" in layout:
        raise Rejected(absent("no mask or bias is specified for packed tokens"))
    return arrange_mask(x, axes, layout)


def mask(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    if inputs.mask is None:
        return {}
    form = inputs.form
    given = over_scores(inputs.mask ^ (conventions["mask"] == "block"), form.mask_axes, inputs, conventions)
    return {"mask": given if form.mask_encoding == "bool" else given.to(inputs.q.dtype)}


def bias(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    """It travels in the mask's parameter if it has none of its own, or is itself an additive mask."""
    if inputs.bias is None:
        return {}
    is_mask = inputs.form.bias_is_mask and conventions["mask"] == "additive"
    role = "mask" if "mask" in signature.roles and (is_mask or "bias" not in signature.roles) else "bias"
    if role == "mask" and inputs.mask is not None:
        raise Rejected(absent("they share one parameter"))
    return {role: over_scores(inputs.bias, inputs.form.bias_axes, inputs, conventions)}


def lengths_of(inputs: Inputs) -> tuple[Tensor, Tensor]:
    batch, _, queries, keys = inputs.scores_shape
    return (
        torch.full((batch,), queries) if inputs.query_lengths is None else inputs.query_lengths,
        torch.full((batch,), keys) if inputs.key_lengths is None else inputs.key_lengths,
    )


def starts(lengths: Tensor) -> Tensor:
    return nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def lengths(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    if "query_starts" in signature.roles:
        query_lengths, key_lengths = lengths_of(inputs)
        if "key_starts" in signature.roles:
            return {"query_starts": starts(query_lengths), "key_starts": starts(key_lengths)}
        if not key_lengths.equal(query_lengths):
            raise Rejected(absent("one list of starts serves queries and keys"))
        return {"query_starts": starts(query_lengths)}
    if inputs.key_lengths is None:
        return {}
    if inputs.query_lengths is None or conventions["lengths_cover"] == "both":
        return {"key_lengths": inputs.key_lengths.int()}
    return {"key_lengths": inputs.key_lengths.int(), "query_lengths": inputs.query_lengths.int()}


def window(inputs: Inputs, signature: "Signature", conventions: Conventions) -> Arguments:
    if inputs.window is None:
        return {}
    _, _, queries, keys = inputs.scores_shape
    role = "window_right" if "window_right" in signature.roles else "window"
    default = signature.default(role) if role in signature.roles else None
    unbounded = -1 if default in (-1, (-1, -1)) else queries + keys + abs(inputs.offset or 0)
    left, right = (unbounded if side is None else side for side in inputs.window)
    if role == "window_right":
        has_left = "window_left" in signature.roles or inputs.window[0] is not None
        return {"window_right": right} | ({"window_left": left} if has_left else {})
    if conventions["window"] == "pair":
        return {"window": (left, right)}
    size = {"inclusive": left, "exclusive": left + 1, "halved": 2 * left + 1}[conventions["window_edge"]]
    if size == default == 0:
        raise Rejected(absent("a size of 0 turns its window off"))
    return {"window": size}
