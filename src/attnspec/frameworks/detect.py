"""Finds a function's framework from the arrays that it takes and returns."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

from attnspec.core.compiling import compiling_every_call
from attnspec.core.subject import Subject
from attnspec.core.torch_private import tree_leaves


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
    def answers_in(convert: Callable[[torch.Tensor], Any]) -> str | None:
        def given(x: Any) -> Any:
            return convert(x.detach().clone()) if isinstance(x, torch.Tensor) else x

        with contextlib.suppress(Exception), compiling_every_call():
            result = function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
            return next(filter(None, map(framework_of, tree_leaves(result))), None)
        return None

    # Much NumPy code half works on tensors, but has to turn them into arrays on the way.
    with mock.patch.object(
        torch.Tensor, "__array__", autospec=True, side_effect=torch.Tensor.__array__
    ) as read:
        to_tensors = answers_in(torch.Tensor.detach)
    if to_tensors == "jax" or (to_tensors == "torch" and not read.called):
        return to_tensors
    if (to_arrays := answers_in(torch.Tensor.numpy)) in ("numpy", "jax"):
        return to_arrays
    if to_tensors:
        return "torch"
    if "jax" in sys.modules:  # which may use what only its own arrays have
        return answers_in(importlib.import_module("attnspec.frameworks.jax").to_array) and "jax"
    return None


def framework_of(result: object) -> str | None:
    if "jax" in sys.modules and isinstance(result, sys.modules["jax"].Array):
        return "jax"
    if isinstance(result, np.ndarray | np.generic | float):
        return "numpy"
    return "torch" if isinstance(result, torch.Tensor) else None
