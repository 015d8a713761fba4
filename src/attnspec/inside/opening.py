"""The ways in which a KV cache may start."""

import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from attnspec.core.trial import monitor, subject_code
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import names, words_of
from attnspec.inside.weights import weights_of

STARTS_A_CACHE = re.compile(
    r"(new|init|initial|initiali[sz]e|make|create|empty|build|alloc|allocate|prepare|enable|set|setup"
    r"|reset|clear)_\w*(cache|state|kv)s?|reset"
)
# What a parameter of such a method or class stands for, by a part of its name. The first match wins.
MEANINGS = {
    "batch": r"batch|^b$|bsz|^bs$",
    "layers": r"layer|depth",
    "dtype": r"dtype",
    "device": r"device",
    "length": r"len|seq|size|capacity",
    "config": r"config|cfg",
    "model": r"model",
}


class GrowingCache:
    """Stands in for a cache whose class is out of reach. Keys and values are (B, heads, S, D)."""

    def __init__(self) -> None:
        self.held: dict[int | None, tuple[Tensor, Tensor]] = {}

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int | None, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        if past := self.held.get(layer_idx):
            keys, values = torch.cat([past[0], keys], -2), torch.cat([past[1], values], -2)
        self.held[layer_idx] = keys, values
        return keys, values

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self.held[layer_idx][0].shape[-2] if layer_idx in self.held else 0

    def get_usable_length(self, _: int, layer_idx: int | None = 0) -> int:
        return self.get_seq_length(layer_idx)


@dataclass(frozen=True)
class Opening:
    """How a cache starts: with a method of the model, as a class from its file, or as an empty container."""

    way: Literal["method", "class", "stand_in", "literal"] = "literal"
    name: str = ""  # of the method or the class
    arguments: tuple[tuple[str, str], ...] = ()  # each parameter, with its key in `MEANINGS`
    per_layer: bool = False  # the cache is a list, with one instance of the class for each layer
    empty: Any = None

    def function(self, module: nn.Module) -> Callable[..., Any]:
        if self.way == "stand_in":
            return GrowingCache
        function: Callable[..., Any] = getattr(module if self.way == "method" else file_of(module), self.name)
        return function

    def open(self, module: nn.Module, batch: int, length: int, device: str) -> Any:
        """Ready the module, and return the empty cache to pass to it."""
        if self.way == "literal":
            return copy.deepcopy(self.empty)
        weight = next(iter(weights_of(module).values()), torch.empty(0, device=device))
        values = {
            "batch": batch,
            "layers": depth_of(module),
            "dtype": weight.dtype,
            "device": weight.device,
            "length": length,
            "config": next(
                (getattr(module, name) for name in names("config") if hasattr(module, name)), None
            ),
            "model": module,
        }
        function, arguments = self.function(module), {name: values[key] for name, key in self.arguments}
        with subject_code():
            if self.per_layer:
                return [monitor.get().make(function, arguments) for _ in range(depth_of(module))]
            return monitor.get().make(function, arguments)

    def __str__(self) -> str:
        if self.way == "stand_in":
            return "is a stand-in of the audit's, whose update() concatenates"
        if self.way == "literal":
            return f"starts as {self.empty}"
        if self.per_layer:
            return f"starts as a {self.name}() a layer"
        return f"starts {'with' if self.way == 'method' else 'as'} {self.name}()"


def is_about_a_cache(name: str) -> bool:
    """A cache of keys and values, that is, and not one of angles or masks."""
    words = set(words_of(name))
    is_of_a_table = not words.isdisjoint([*names("position_word"), "mask"])
    return not (name.startswith("_") or is_of_a_table or words.isdisjoint(["cache", "caches", "cached"]))


def file_of(module: nn.Module) -> object:
    return sys.modules.get(type(module).__module__, object)


def depth_of(module: nn.Module) -> int:
    """The length of its own longest list of layers, or else of a deeper list, or else of its own sequence."""
    own = [len(part) for part in module.children() if isinstance(part, nn.ModuleList)]
    nested = (len(part) for part in module.modules() if isinstance(part, nn.ModuleList))
    sequences = [len(part) for part in module.children() if isinstance(part, nn.Sequential)]
    return max(own, default=0) or next(nested, 0) or max(sequences, default=1)


def arguments_for(function: Callable[..., Any]) -> tuple[tuple[str, str], ...]:
    """A default is left alone, unless it is that of the batch size or of the dtype."""
    meanings: dict[str, str] = {}
    for name, default in parameters_of(function).items():
        for meaning, pattern in MEANINGS.items():
            if re.search(pattern, name.lower()) and (
                default is REQUIRED or "batch" in name or name == "dtype"
            ):
                meanings.setdefault(name, meaning)
    return tuple(meanings.items())


def by_methods(module: nn.Module) -> Iterator[Opening]:
    for name in filter(STARTS_A_CACHE.fullmatch, dir(type(module))):
        if callable(getattr(type(module), name)) and not hasattr(nn.Module, name):
            yield Opening("method", name, arguments_for(getattr(module, name)))


def by_classes(module: nn.Module) -> Iterator[Opening]:
    for name, kind in vars(file_of(module)).items():
        if inspect.isclass(kind) and "cache" in name.lower() and not issubclass(kind, type(module)):
            yield (one := Opening("class", name, arguments_for(kind)))
            yield replace(one, per_layer=True)


def by_containers(module: nn.Module) -> Iterator[Opening]:
    layers = range(depth_of(module))
    empties: list[Any] = [[], {}, [None for _ in layers], [{} for _ in layers], [[] for _ in layers]]
    for empty in empties:
        yield Opening(empty=empty)
