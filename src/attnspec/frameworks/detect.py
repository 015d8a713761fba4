"""Finds a function's framework from the arrays that it takes and returns."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from attnspec.core.bridges import bridges
from attnspec.core.compiling import compiling_every_call
from attnspec.core.errors import Rejected
from attnspec.core.raising import is_bridge, is_our_slip, steps_of
from attnspec.core.reasons import gap
from attnspec.core.subject import Subject
from attnspec.core.torch_private import tree_leaves
from attnspec.core.trial import monitor
from attnspec.frameworks import Framework


def bridge_to(name: str) -> Framework:
    return cast(Framework, importlib.import_module(bridges()[name]))


def in_use() -> list[str]:
    """A framework that nothing has imported is not the subject's, and may not even be installed."""
    return [name for name in bridges() if name in sys.modules]


class Bridge:
    """Calls a subject's function in its framework, which the first call that it takes reveals."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.framework = subject.conventions.get("framework")

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return monitor.get().call(function, partial(self.cross, function), args, kwargs)

    def cross(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for conversion in getattr(function, "conversions", ()):  # those that a wrapper makes itself
            self.tell(conversion)
        if self.framework is None and not isinstance(function, torch.nn.Module):
            self.framework = detect(function, args, kwargs)
        if self.framework is None or self.framework == "torch":
            result = function(*args, **kwargs)
            if framework_of(result) == "torch":
                self.framework = "torch"
            return result
        self.subject.conventions["framework"] = self.framework
        return across(self.framework, function, self.tell, args, kwargs)

    def tell(self, conversion: str) -> None:
        if conversion not in self.subject.notes:
            self.subject.notes.append(conversion)


def across(
    name: str,
    function: Callable[..., Any],
    tell: Callable[[str], None],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Call `function` through a bridge. Only an error that came out of `function` is the subject's."""
    its_errors: list[Exception] = []

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            its_errors.append(error)
            raise

    try:
        return bridge_to(name).bridged(watched, tell)(*args, **kwargs)
    except Exception as error:
        if its_errors or is_bridge(steps_of(error)[-1]):
            raise
        failed = f"the bridge to {name} could not carry the call: {error!r}"
        raise Rejected(gap(f"{failed}; audit a wrapper that converts the tensors itself")) from None


class Conversions(TorchFunctionMode):
    """Much NumPy code half works on tensors, but has to turn them into arrays on the way."""

    seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling() and func is torch.Tensor.__array__:
            self.seen = True
        return func(*args, **(kwargs or {}))


def detect(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    def answer_to(convert: Callable[[torch.Tensor], Any]) -> str | None:
        """The framework of what it returns for arguments that are converted so."""

        def given(x: Any) -> Any:
            return convert(x.detach().clone()) if isinstance(x, torch.Tensor) else x

        try:
            with compiling_every_call():
                result = function(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
        except Exception as error:
            if is_bridge(steps_of(error)[-1]) and is_our_slip(error):
                raise
            return None
        return framework_of(result)

    with Conversions() as conversions:
        to_tensors = answer_to(torch.Tensor.detach)
    if to_tensors == "torch" and not conversions.seen:
        return "torch"
    if to_tensors not in (None, "torch", "numpy"):  # any framework's code may hand back NumPy's arrays
        return to_tensors
    for name in sorted(in_use(), key=lambda name: name != "numpy"):  # whose arrays most others take too
        if (answer := answer_to(bridge_to(name).to_array)) and answer != "torch":
            return answer if name == "numpy" else name
        if to_tensors:  # it converts tensors itself
            return "torch"
    return None


def framework_of(result: object) -> str | None:
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            return "torch"
        if name := next((name for name in in_use() if bridge_to(name).is_array(leaf)), None):
            return name
    return None
