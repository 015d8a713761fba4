"""Turns the specification's inputs into one subject's arguments."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from attnspec.core.choices import Conventions
from attnspec.core.errors import Rejected
from attnspec.infer.signatures import REQUIRED
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.layouts import arrange, with_axes
from attnspec.kinds.attention.options import OPTIONS
from attnspec.kinds.attention.signature import Signature
from attnspec.kinds.attention.spelling import Arguments, lengths_of
from attnspec.kinds.attention.strides import placed

OFF = {role: option.off for option in OPTIONS.values() for role in option.roles}


def strides_for(name: str, inputs: Inputs) -> str | None:
    which, _, layout = (inputs.form.strides or "").partition(" ")
    return layout if which in (name, "all") else None


def parameter_of(name: str, signature: Signature) -> str:
    """A bias travels in the mask's parameter unless it has its own."""
    return signature.roles[name if name in signature.roles or name != "bias" else "mask"]


def spell(inputs: Inputs, signature: Signature, conventions: Conventions, device: str) -> dict[str, Any]:
    """The arguments by parameter name, the positional ones first."""
    roles, asked = signature.roles, options(inputs, signature, conventions)
    if asked.keys() - roles.keys():
        raise Rejected(signature.absence)
    given: dict[str, Any] = {name: None for name, value in signature.defaults.items() if value is REQUIRED}
    given |= {roles[role]: value for role, value in implied(inputs, signature, conventions).items()}
    for role, value in (tensors(inputs, conventions) | asked).items():
        field = "bias" if role == "mask" and inputs.mask is None else role
        is_tensor = isinstance(value, Tensor)
        given[roles[role]] = placed(value, strides_for(field, inputs), device) if is_tensor else value
    return {name: signature.defaults[name] for name in signature.positional} | given


def tensors(inputs: Inputs, conventions: Conventions) -> Arguments:
    layout = with_axes(conventions["layout"], inputs.form.axes)
    query_lengths, key_lengths = lengths_of(inputs)
    return {
        "q": arrange(inputs.q, layout, query_lengths),
        "k": arrange(inputs.k, layout, key_lengths),
        "v": arrange(inputs.v, layout, key_lengths),
    }


def options(inputs: Inputs, signature: Signature, conventions: Conventions) -> Arguments:
    """Those that this call cannot do without."""
    asked: Arguments = {}
    for option in OPTIONS.values():
        if option.spell:
            asked |= option.spell(inputs, signature, conventions)
        elif option.make and (value := getattr(inputs, option.name)) is not None:
            asked[option.name] = value
    return asked


def longest(lengths: Tensor | None, x: Tensor) -> int:
    return x.shape[2] if lengths is None else int(lengths.max())


def implied(inputs: Inputs, signature: Signature, conventions: Conventions) -> Arguments:
    """What a subject is told if it asks: facts about the shapes, and that an option is off."""
    heads, kv_heads, width = inputs.q.shape[1], inputs.k.shape[1], inputs.q.shape[3]
    form = inputs.form
    facts: Arguments = {
        "causal": False,
        "dropout": None if conventions["dropout"] == "layer" else 0.0,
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
    return {
        role: value
        for role, value in facts.items()
        if role in signature.roles and signature.default(role) not in OFF.get(role, ())
    }
