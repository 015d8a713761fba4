"""Finds a function's framework from the arrays that it takes and returns."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from attnspec.core.options import FRAMEWORKS
from attnspec.core.subject import Subject


class Bridge:
    """Calls a subject's function in its framework, which the first call that it takes reveals."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.framework = subject.conventions.get("framework")

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for conversion in getattr(function, "conversions", ()):  # those that a wrapper makes itself
            self.tell(conversion)
        if self.framework is None and not isinstance(function, torch.nn.Module):
            self.framework = detect(function, args, kwargs)
        if self.framework not in (None, "torch"):
            self.subject.conventions["framework"] = self.framework
            module = importlib.import_module(f"attnspec.frameworks.{self.framework}")
            function = module.bridged(function, self.tell)
        return function(*args, **kwargs)

    def tell(self, conversion: str) -> None:
        if conversion not in self.subject.notes:
            self.subject.notes.append(conversion)


def detect(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    for convert, answers in attempts():

        def given(x: Any, convert: Callable[[torch.Tensor], Any] = convert) -> Any:
            return convert(x.detach().clone()) if isinstance(x, torch.Tensor) else x

        with contextlib.suppress(Exception):
            result = function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
            if found := [name for name in map(framework_of, tree_leaves(result)) if name in answers]:
                return found[0]
    return None


def attempts() -> Iterator[tuple[Callable[[torch.Tensor], Any], tuple[str, ...]]]:
    """Arrays to pass, and the answers that settle it. NumPy code may half work on tensors, so it leads."""
    yield torch.Tensor.numpy, FRAMEWORKS
    yield torch.Tensor.detach, ("torch", "jax")
    if "jax" in sys.modules:
        yield importlib.import_module("attnspec.frameworks.jax").to_array, ("jax",)


def framework_of(result: object) -> str | None:
    if "jax" in sys.modules and isinstance(result, sys.modules["jax"].Array):
        return "jax"
    if isinstance(result, np.ndarray | np.generic | float):
        return "numpy"
    return "torch" if isinstance(result, torch.Tensor) else None
