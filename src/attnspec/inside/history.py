"""Frees a module of the autograd graphs that it has kept."""

from typing import Any

from torch import Tensor, nn


def drop_history(thing: object) -> None:
    """Cut our copy loose from earlier backward passes, whose freed graphs a cache would lead back into."""
    for part in thing.modules() if isinstance(thing, nn.Module) else ():
        for parameter in part.parameters(recurse=False):
            parameter.grad = None
        detach_inside(vars(part))


def detach_inside(holder: dict[Any, Any] | list[Any], depth: int = 3) -> None:
    """Three levels reach a buffer, and the tensors in a list of pairs. Any limit ends a cycle."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, Tensor):
            if value.grad_fn is not None:
                holder[key] = value.detach()
        elif not depth or isinstance(value, nn.Module):
            continue
        elif isinstance(value, dict | list):
            if value:
                detach_inside(value, depth - 1)
        elif type(value) is tuple and any(isinstance(part, Tensor) for part in value):
            detach_inside(parts := list(value), depth - 1)
            holder[key] = tuple(parts)
