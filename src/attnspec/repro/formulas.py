"""Short expressions for a law's constants, so that a script can draw a large tensor and not list it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attnspec.core.autodiff import tensors_in
from attnspec.repro.program import IN_PLACE, Program, Source, Unwritable

LONGEST_FORMULA = 2000  # characters


class Formulas(Program):
    """A write through a view leaves a formula stale, so whoever uses one evaluates it first."""

    def __init__(self) -> None:
        super().__init__()
        self.of = WeakIdKeyDictionary()

    def spell(self, value: Any) -> Source:
        if isinstance(value, torch.Generator):
            return lambda: f"torch.Generator().manual_seed({value.initial_seed()})"
        if isinstance(value, Tensor):
            formula: str = self.of[value]
            return lambda: formula
        return super().spell(value)

    def note(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, parts = getattr(func, "__name__", ""), tensors_in(result)
        with contextlib.suppress(KeyError, Unwritable):  # an argument has no formula
            if name == "__setitem__":
                self.keep(args[0], self.call("put", args, {})())
            elif isinstance(result, tuple | list):
                for index, part in enumerate(parts):
                    self.keep(part, f"{self.operation(func, args, kwargs)()}[{index}]")
            elif parts and (IN_PLACE.fullmatch(name) or not any(result is given for given in args)):
                self.keep(result, self.operation(func, args, kwargs)())

    def keep(self, tensor: Tensor, formula: str) -> None:
        if len(formula) <= LONGEST_FORMULA:
            self.of[tensor] = formula
