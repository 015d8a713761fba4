"""What a module says about itself in its attributes, or in those of its parts and its config."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from attnspec.infer import declarations as reader
from attnspec.infer.vocabulary import names
from attnspec.inside.weights import weights_of

NAMES = {
    "heads": names("heads", "held_heads"),
    "scale": names("scale", "held_scale"),
    **{what: names(what) for what in ("softcap", "window", "causal", "rotary_base", "rotary_width", "eps")},
}
TYPES = {"causal": (bool,), "heads": (int,), "window": (int,), "rotary_width": (int,)}


def declarations(module: nn.Module, what: str) -> Iterator[Any]:
    """Positive numbers, or the state of a switch; the outermost first."""
    found = reader.declarations(
        module, NAMES[what], TYPES.get(what, reader.NUMBERS), configs=what == "rotary_base"
    )
    return (one.value for one in found if one.value > 0 or one.value is False)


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
