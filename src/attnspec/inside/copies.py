"""Copies of a module that share nothing with it. Reproducers carry this source, so it imports only torch."""

import contextlib
import copy
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode


class CopyingAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history, and a lazy buffer that has no values yet."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            tensor, memo = args
            if is_lazy(tensor):
                lazy: Any = type(tensor)
                return lazy(tensor.requires_grad, tensor.device, tensor.dtype)
            if not tensor.is_leaf:
                return copy.deepcopy(tensor.detach(), memo)
        return func(*args, **(kwargs or {}))


def copy_of(module: nn.Module) -> nn.Module:
    copies: dict[int, Any] = {}
    with CopyingAnyTensor():
        copied = copy.deepcopy(module, copies)
    # `deepcopy` shares functions, so a lambda or a hook in the copy would still use the original's layers.
    for part in [part for key, part in copies.items() if key != id(copies)]:
        holder = part if isinstance(part, dict | list) else getattr(part, "__dict__", {})
        for key, value in list(enumerate(holder) if isinstance(holder, list) else holder.items()):
            if isinstance(value, FunctionType) or (type(value) is tuple and any(map(callable, value))):
                holder[key] = rebound(value, copies)
    return copied


def rebound(value: Any, copies: dict[int, Any]) -> Any:
    """`value`, or its like that refers to the copies of whatever `value` refers to."""
    if id(value) in copies and type(value) is not tuple:
        return copies[id(value)]
    if isinstance(value, FunctionType):
        copies[id(value)] = value  # it may refer to itself
        copies[id(value)] = rebound_function(value, copies)
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if type(value) in (tuple, list):
        parts = [part if isinstance(part, list) else rebound(part, copies) for part in value]
        if any(new is not old for new, old in zip(parts, value, strict=True)):
            return type(value)(parts)
    return value


def rebound_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    cells, defaults = list(function.__closure__ or ()), rebound(function.__defaults__, copies)
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # a cell may be empty
            if (held := rebound(cell.cell_contents, copies)) is not cell.cell_contents:
                cells[index] = CellType(held)
    if defaults is function.__defaults__ and list(map(id, cells)) == list(
        map(id, function.__closure__ or ())
    ):
        return function
    new = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, tuple(cells))
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new
