"""The objects that speak for one attention layer: itself, then each ancestor, with parts and configs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from torch import nn

from attnspec.infer.declarations import Declaration, name_of
from attnspec.infer.vocabulary import has_word, names


@dataclass(frozen=True)
class Holder:
    path: str
    thing: object
    fields: Mapping[str, Any]
    is_rotary: bool = False  # so `base` or `factor` on it is about the turn

    @property
    def name(self) -> str:
        return name_of(self.thing)

    def declaration(self, name: str) -> Declaration:
        return Declaration(f"{self.path}.{name}".lstrip("."), self.fields[name])

    def under(self, *concepts: str) -> list[Declaration]:
        return [self.declaration(name) for name in names(*concepts) if name in self.fields]


def attributes_of(thing: object) -> dict[str, Any]:
    """With those of its class. No property is run."""
    if isinstance(thing, Mapping):
        return {str(name): value for name, value in thing.items()}
    if isinstance(thing, tuple):
        return dict(zip(getattr(thing, "_fields", ()), thing, strict=False))
    found: dict[str, Any] = {}
    for owner in reversed(type(thing).__mro__):
        for name, value in vars(owner).items() if owner not in nn.Module.__mro__ else ():
            if isinstance(value, MemberDescriptorType):
                found[name] = getattr(thing, name, None)
            elif not hasattr(value, "__get__"):
                found[name] = value
    return found | dict(getattr(thing, "__dict__", {}))


def is_rotary_part(attribute: str, part: object) -> bool:
    if isinstance(part, nn.Module):
        holds_a_layer = any(isinstance(inner, nn.Linear) for inner in part.modules())
        if holds_a_layer or isinstance(part, nn.Identity | nn.ModuleList | nn.ModuleDict):
            return False
        is_named = has_word(name_of(part), "rotary_word") and not has_word(name_of(part), "attention_word")
        return is_named or attribute in names("rotary_part")
    return hasattr(part, "__dict__") and has_word(type(part).__name__, "rotary_word") and callable(part)


def parts_of(path: str, module: nn.Module, *, all_of_them: bool) -> Iterator[Holder]:
    """An ancestor's other parts belong to other layers, so of those only the rotary ones are given."""
    for attribute, part in [*module.named_children(), *vars(module).items()]:
        inner = f"{path}.{attribute}".lstrip(".")
        if is_rotary_part(attribute, part):
            yield Holder(inner, part, attributes_of(part), is_rotary=True)
        elif isinstance(part, nn.Module) and all_of_them:
            yield Holder(inner, part, attributes_of(part))
            yield from parts_of(inner, part, all_of_them=True)
        elif isinstance(part, nn.Module) and has_word(attribute, "rotary_word"):
            yield from parts_of(inner, part, all_of_them=False)


def configs_of(holder: Holder) -> list[Holder]:
    found = holder.under("config", "rotary_config")
    return [Holder(one.path, one.value, attributes_of(one.value)) for one in found if one.value is not None]


class Surroundings:
    def __init__(self, root: nn.Module, path: str) -> None:
        self.rings: list[list[Holder]] = []  # the nearest first; each starts with the layer or an ancestor
        steps = path.split(".") if path else []
        family: set[type] = set()
        for depth in range(len(steps), -1, -1):
            module = root.get_submodule(place := ".".join(steps[:depth]))
            own = Holder(place, module, attributes_of(module))
            sorts = {type(config.thing) for config in configs_of(own)}
            if family and sorts and family.isdisjoint(sorts):
                break  # another sort of config describes another model, such as the one around a vision tower
            family |= sorts
            holders = [own, *parts_of(place, module, all_of_them=depth == len(steps))]
            self.rings.append([*holders, *(config for holder in holders for config in configs_of(holder))])

    @property
    def holders(self) -> list[Holder]:
        return [holder for ring in self.rings for holder in ring]

    def nearest(self, concept: str, *types: type) -> Declaration | None:
        found = (one for holder in self.holders for one in holder.under(concept))
        return next((one for one in found if type(one.value) in types), None)

    def value(self, concept: str, *types: type) -> Any:
        return found.value if (found := self.nearest(concept, *types)) else None

    @property
    def index(self) -> int | None:
        index: int | None = self.value("any_layer_index", int)
        return index

    def entries(self, concept: str) -> list[Declaration]:
        """The layer's entry in a list that has one for each layer; all of them if its place is unknown."""
        if (found := self.nearest(concept, list, tuple)) is None:
            return []
        every = [Declaration(f"{found.path}[{i}]", value) for i, value in enumerate(found.value)]
        return [every[self.index]] if self.index in range(len(every)) and self.index is not None else every

    @property
    def types(self) -> set[str]:
        """The layer's type, such as "sliding_attention", or each that it may have."""
        own = self.value("layer_type", str)
        return {own} if own else {str(one.value) for one in self.entries("layer_types")}

    @property
    def is_local(self) -> bool | None:
        """Whether it is one of the layers with a window, if that is said."""
        said = {bool(one.value) for one in self.entries("local_layers")}
        said = said or {has_word(name, "local_word") for name in self.types}
        local: bool | None = said.pop() if len(said) == 1 else self.value("local_switch", bool)
        return local

    @property
    def mixes_layers(self) -> bool:
        """Whether the model says that some of its layers are local, and others may not be."""
        types = self.value("layer_types", list, tuple) or ()
        has_window = bool(types and self.value("keys_in_window", int))
        has_pattern = self.nearest("layer_pattern", int, str, list) is not None
        return has_window or has_pattern or any(has_word(str(name), "local_word") for name in types)
