"""Calls a subject and keeps the means to differentiate the call."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnspec.core.backward import differentiate
from attnspec.core.trial import monitor, subject_code


class Source(torch.autograd.Function):
    """A scalar whose backward pass hands out the given gradients, strides and all.

    `grad_outputs` does the same, but its first use imports sympy, which takes a tenth of an audit.
    """

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor, ...], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, *ctx.gradients


@dataclass(frozen=True)
class Returned:
    tensors: list[Tensor]  # every tensor in the result, in order
    leaves: Mapping[str, Tensor]

    def gradients(self, upstream: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """The gradient of each leaf, given those of some results. A missing one is zero."""
        outputs, flows = [self.tensors[index] for index in upstream], list(upstream.values())
        leaves = list(self.leaves.values())
        found = monitor.get().backward(partial(pull_back, outputs, flows, leaves), outputs, flows, leaves)
        return dict(zip(self.leaves, found, strict=True))


def pull_back(outputs: list[Tensor], upstream: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    found: tuple[Tensor | None, ...] = (None,) * len(leaves)
    if live and leaves:
        flows = tuple(upstream[index] for index in live)
        with subject_code(), torch.enable_grad():
            source = Source.apply(flows, *(outputs[index] for index in live))  # type: ignore[no-untyped-call]
            found = differentiate(source, leaves)
    return [torch.zeros_like(leaf) if one is None else one for leaf, one in zip(leaves, found, strict=True)]


def directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return monitor.get().call(function, function, args, kwargs)


def invoke(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    positional: int,
    wrt: Collection[str] = (),
    through: Callable[..., Any] = directly,
) -> Returned:
    """Pass the first `positional` arguments by position and the rest by name, perhaps `through` a bridge."""
    leaves = {name: arguments[name].requires_grad_() for name in wrt}
    items = list(arguments.items())
    with subject_code(arguments), torch.set_grad_enabled(bool(leaves)):
        result = through(function, *(value for _, value in items[:positional]), **dict(items[positional:]))
    return Returned(tensors_in(result), leaves)


def tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    elif is_dataclass(result) and not isinstance(result, type):
        result = [getattr(result, field.name) for field in fields(result)]
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []
