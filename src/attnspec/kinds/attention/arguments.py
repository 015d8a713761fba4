"""Spells the specification's inputs as one subject's arguments."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from attnspec.core.choices import Conventions
from attnspec.core.errors import Rejected
from attnspec.core.reasons import absent
from attnspec.infer.signatures import REQUIRED
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.layouts import arrange, arrange_mask, with_axes
from attnspec.kinds.attention.signature import Signature
from attnspec.kinds.attention.strides import placed

NO_PARAMETER = absent("no such parameter")
ONE_MASK_PARAMETER = absent("they share one parameter")


def strides_for(name: str, inputs: Inputs) -> str | None:
    which, _, layout = (inputs.form.strides or "").partition(" ")
    return layout if which in (name, "all") else None


def parameter_of(name: str, signature: Signature) -> str:
    """A bias travels in the mask's parameter unless it has its own."""
    return signature.roles[name if name in signature.roles or name != "bias" else "mask"]


def spell(inputs: Inputs, signature: Signature, conventions: Conventions, device: str) -> dict[str, Any]:
    """The arguments by parameter name, the positional ones first."""
    roles = signature.roles
    asked = tensors(inputs, roles, conventions) | options(inputs, signature, conventions)
    if asked.keys() - roles.keys() - {"bias" if "mask" in roles else ""}:
        raise Rejected(NO_PARAMETER)
    if "bias" in asked and "mask" in asked and "bias" not in roles:
        raise Rejected(ONE_MASK_PARAMETER)
    given: dict[str, Any] = {name: None for name, value in signature.defaults.items() if value is REQUIRED}
    given |= {roles[role]: value for role, value in implied(inputs, signature).items() if role in roles}
    for role, value in asked.items():
        is_tensor = isinstance(value, Tensor)
        given[parameter_of(role, signature)] = (
            placed(value, strides_for(role, inputs), device) if is_tensor else value
        )
    return {name: signature.defaults[name] for name in signature.positional} | signature.fixed | given


def tensors(inputs: Inputs, roles: dict[str, str], conventions: Conventions) -> dict[str, Any]:
    form = inputs.form
    layout = with_axes(conventions["layout"], form.axes)
    if "T" in layout and (inputs.mask is not None or inputs.bias is not None):
        raise Rejected(absent("no mask or bias is specified for packed tokens"))
    query_lengths, key_lengths = lengths_of(inputs)
    arguments: dict[str, Any] = {
        "q": arrange(inputs.q, layout, query_lengths),
        "k": arrange(inputs.k, layout, key_lengths),
        "v": arrange(inputs.v, layout, key_lengths),
        "sinks": inputs.sinks,
    }
    if inputs.mask is not None:
        mask = arrange_mask(inputs.mask ^ (conventions["mask"] == "block"), form.mask_axes, layout)
        arguments["mask"] = mask if form.mask_encoding == "bool" else mask.to(inputs.q.dtype)
    if inputs.bias is not None:
        arguments["bias"] = arrange_mask(inputs.bias, form.bias_axes, layout)
    if inputs.padding is not None:
        arguments["padding"] = inputs.padding ^ (conventions["padding"] == "block")
    if "query_starts" in roles:
        arguments["query_starts"] = starts(query_lengths)
        if "key_starts" in roles or not key_lengths.equal(query_lengths):
            arguments["key_starts"] = starts(key_lengths)
    elif inputs.key_lengths is not None:
        arguments["key_lengths"] = key_lengths.int()
        if inputs.query_lengths is not None and conventions["lengths_cover"] == "keys":
            arguments["query_lengths"] = query_lengths.int()
    return {role: tensor for role, tensor in arguments.items() if tensor is not None}


def lengths_of(inputs: Inputs) -> tuple[Tensor, Tensor]:
    batch, _, queries, keys = inputs.scores_shape
    return (
        torch.full((batch,), queries) if inputs.query_lengths is None else inputs.query_lengths,
        torch.full((batch,), keys) if inputs.key_lengths is None else inputs.key_lengths,
    )


def longest(lengths: Tensor | None, x: Tensor) -> int:
    return x.shape[2] if lengths is None else int(lengths.max())


def starts(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def options(inputs: Inputs, signature: Signature, conventions: Conventions) -> dict[str, Any]:
    """The scalar options that this call cannot do without."""
    wanted = {"scale": inputs.scale, "softcap": inputs.softcap, "offset": inputs.offset}
    wanted["dropout"] = inputs.dropout or None
    if inputs.causal and conventions["causality"] != "always":
        wanted["causal"] = True
    arguments = {role: value for role, value in wanted.items() if value is not None}
    return arguments if inputs.window is None else arguments | window(inputs, signature, conventions)


def window(inputs: Inputs, signature: Signature, conventions: Conventions) -> dict[str, Any]:
    assert inputs.window is not None
    _, _, queries, keys = inputs.scores_shape
    two_parameters = "window_left" in signature.roles
    default = (
        signature.default("window_left")
        if two_parameters
        else signature.defaults.get(signature.roles.get("window", ""))
    )
    unbounded = -1 if default in (-1, (-1, -1)) else queries + keys + abs(inputs.offset or 0)
    left, right = (unbounded if side is None else side for side in inputs.window)
    if two_parameters:
        return {"window_left": left, "window_right": right}
    if conventions["window"] == "pair":
        return {"window": (left, right)}
    sizes = {"inclusive": left, "exclusive": left + 1, "halved": 2 * left + 1}
    return {"window": sizes[conventions["window_edge"]]}


def implied(inputs: Inputs, signature: Signature) -> dict[str, Any]:
    """What a subject is told if it asks: facts about the shapes, and that an option is off."""
    heads, kv_heads, width = inputs.q.shape[1], inputs.k.shape[1], inputs.q.shape[3]
    form = inputs.form
    facts: dict[str, Any] = {
        "causal": False,
        "dropout": 0.0,
        "training": form.training and "dropout" in signature.roles,  # else it has a rate of its own
        "seed": form.seed,
        "gqa": heads != kv_heads,
        "heads": heads,
        "kv_heads": kv_heads,
        "width": width,
        "longest_query": longest(inputs.query_lengths, inputs.q),
        "longest_key": longest(inputs.key_lengths, inputs.k),
        "weights": "weights" in form.returns,
        "lse": "lse" in form.returns,
        "scale": inputs.effective_scale,
        "softcap": None,
        "window": None,
        "offset": 0,
        "module": SimpleNamespace(
            num_key_value_groups=heads // kv_heads, head_dim=width, training=form.training, is_causal=False
        ),
    }
    # Leave a default alone when it already means "off": the subject's own default scale is under test.
    off = {"scale": (None,), "dropout": (None,), "softcap": (None, 0), "offset": (None, 0)}
    off["window"] = (None, -1, 0, (-1, -1), (None, None))  # type: ignore[assignment]
    return {
        role: value
        for role, value in facts.items()
        if role in signature.roles and signature.default(role) not in off.get(role, ())
    }
