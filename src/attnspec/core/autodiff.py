"""Calls a subject and keeps the means to differentiate the call."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec.core.backward import differentiate
from attnspec.core.trial import subject_code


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
        live = {index: gradient for index, gradient in upstream.items() if self.tensors[index].requires_grad}
        found: tuple[Tensor | None, ...] = (None,) * len(self.leaves)
        if live and self.leaves:
            outputs = [self.tensors[index] for index in live]
            with subject_code(), torch.enable_grad():
                source = Source.apply(tuple(live.values()), *outputs)  # type: ignore[no-untyped-call]
                found = differentiate(source, list(self.leaves.values()))
        return {
            name: torch.zeros_like(leaf) if gradient is None else gradient
            for (name, leaf), gradient in zip(self.leaves.items(), found, strict=True)
        }


def invoke(
    function: Callable[..., Any], arguments: Mapping[str, Any], positional: int, wrt: Collection[str] = ()
) -> Returned:
    """Pass the first `positional` arguments by position and the rest by name."""
    leaves = {name: arguments[name].requires_grad_() for name in wrt}
    items = list(arguments.items())
    with subject_code(arguments), torch.set_grad_enabled(bool(leaves)):
        result = function(*(value for _, value in items[:positional]), **dict(items[positional:]))
    return Returned(tensors_in(result), leaves)


def tensors_in(result: object) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, Tensor) else []
