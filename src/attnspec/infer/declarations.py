"""What a subject says about itself: in its name, its attributes, and those of its parts and their configs."""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from attnspec.core.reasons import Reason, by_declaration
from attnspec.infer.vocabulary import names, words_of

NUMBERS = (int, float)


@dataclass(frozen=True)
class Declaration:
    path: str  # such as attn.config.rope_theta
    value: Any

    @property
    def reason(self) -> Reason:
        return by_declaration(f"its attribute {self.path} = {self.value!r}")


def fields_of(holder: object) -> Mapping[str, Any]:
    return holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})


def holders(thing: object, *, configs: bool) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The outermost first, each with its path."""
    for path, part in thing.named_modules() if isinstance(thing, nn.Module) else [("", thing)]:
        yield path, (attributes := fields_of(part))
        for name in names("config") if configs else ():
            yield f"{path}.{name}", (config := fields_of(attributes.get(name)))
            yield f"{path}.{name}.rope_parameters", fields_of(config.get("rope_parameters"))


def declarations(
    thing: object, known: Collection[str], types: Collection[type] = NUMBERS, *, configs: bool = True
) -> Iterator[Declaration]:
    """Each value of one of these types that it holds under one of the `known` names."""
    for path, fields in holders(thing, configs=configs):
        for name in known:
            if type(fields.get(name)) in types:
                yield Declaration(f"{path}.{name}".lstrip("."), fields[name])


def agreed(found: Collection[Declaration]) -> Declaration | None:
    """The first, if they all have one value."""
    return next(iter(found)) if len({declaration.value for declaration in found}) == 1 else None


def name_of(thing: object) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    return str(getattr(thing, "__name__", type(thing).__name__))


def named_as(thing: object, word: str) -> Reason | None:
    """If its name has this word, and not after a "non", "no" or "not"."""
    words = words_of(name := name_of(thing))
    for before, current in zip(["", *words], words, strict=False):
        if current == word and before not in ("non", "no", "not", "anti", "without"):
            return by_declaration(f"its name {name}")
    return None
