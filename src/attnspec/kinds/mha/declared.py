"""What a module says about itself in its attributes, or in those of its parts and its config."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from attnspec.inside.weights import weights_of
from attnspec.kinds.attention.signature import OPTIONS

NAMES = {
    "heads": f"{OPTIONS['heads']} num_attention_heads num_head head_count num_q_heads n_q_heads h",
    "scale": f"{OPTIONS['scale']} temperature scale_attn",
    "softcap": OPTIONS["softcap"],
    "window": f"{OPTIONS['window']} attention_window window_len win",
    "causal": "causal is_causal",
    "rotary_base": "rope_theta rope_base rotary_base rotary_emb_base theta base",
    "rotary_width": "rotary_dim rotary_ndims rope_dim rot_dim",
    "eps": "eps variance_epsilon",
}


def declarations(module: nn.Module, what: str) -> Iterator[Any]:
    """Positive numbers, or the state of a switch; the outermost first."""
    holders: list[Any] = [vars(part) for part in module.modules()]
    if what == "rotary_base":
        config = getattr(module, "config", None)
        holders += [getattr(config, "__dict__", {}), getattr(config, "rope_parameters", None) or {}]
    types = {"causal": (bool,), "heads": (int,), "window": (int,), "rotary_width": (int,)}
    for holder in holders:
        for name in NAMES[what].split():
            if type(value := holder.get(name)) in types.get(what, (int, float)) and (
                value > 0 or value is False
            ):
                yield value


def declared(module: nn.Module, what: str) -> Any:
    """The value on which all its declarations agree."""
    values = set(declarations(module, what))
    return values.pop() if len(values) == 1 else None


def layers_in(module: nn.Module) -> int:
    """How many attention layers it may hold: each declares its heads, or takes at least two matrices."""

    def declaring(part: nn.Module) -> int:
        return sum(map(declaring, part.children())) or int(any(declarations(part, "heads")))

    matrices = sum(parameter.ndim > 1 for parameter in weights_of(module).values())
    return max(declaring(module) or matrices // 2, 1)


def without_dropout(module: nn.Module) -> nn.Module:
    for part in module.modules():
        for name, rate in vars(part).items():
            is_rate = "drop" in name.lower() or (name == "p" and "drop" in type(part).__name__.lower())
            if is_rate and isinstance(rate, float):
                setattr(part, name, 0.0)
    return module
