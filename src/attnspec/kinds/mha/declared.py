"""What a module says about itself in its attributes, or in those of its parts and its config."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from attnspec.infer import declarations as reader
from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import has_word, names
from attnspec.inside.weights import weights_of

NAMES = {
    "heads": names("heads", "held_heads"),
    "head_width": names("head_width"),
    **{what: names(what) for what in ("softcap", "window", "causal", "rotary_base", "rotary_width", "eps")},
}
TYPES = {"causal": (bool,)} | dict.fromkeys(("heads", "head_width", "window", "rotary_width"), (int,))


def attributes(module: nn.Module, what: str) -> Iterator[reader.Declaration]:
    """Positive numbers, or the state of a switch; the outermost first."""
    found = reader.declarations(
        module, NAMES[what], TYPES.get(what, reader.NUMBERS), configs=what == "rotary_base"
    )
    return (one for one in found if one.value > 0 or one.value is False)


def declarations(module: nn.Module, what: str) -> Iterator[Any]:
    return (one.value for one in attributes(module, what))


def declared(module: nn.Module, what: str) -> Any:
    """The value on which all its declarations agree."""
    values = set(declarations(module, what))
    return values.pop() if len(values) == 1 else None


def constructor_of(module: nn.Module) -> dict[str, Any]:
    return parameters_of(type(module).__init__)


def batch_first(module: nn.Module) -> reader.Declaration | None:
    """A part's attribute speaks for the whole only if the whole was built to hand it down."""
    found = list(reader.declarations(module, names("batch_first"), (bool,), configs=False))
    hands_down = "batch_first" in constructor_of(module) or type(module).__module__.startswith("torch.nn.")
    own = [one for one in found if "." not in one.path]
    return reader.agreed(own or (found if hands_down else []))


def speaks_of_attention(module: nn.Module) -> bool:
    labels = (f"{path} {reader.name_of(part)}" for path, part in module.named_modules())
    return any(declarations(module, "heads")) or any(has_word(label, "heads_word") for label in labels)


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
