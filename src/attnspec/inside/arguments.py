"""An example's arguments by name, and copies of them that a subject may do anything to."""

import copy
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.infer.signatures import signature_of
from attnspec.inside.copies import CopyingAnyTensor
from attnspec.loading.examples import Example

Place = tuple[Any, ...]  # the keys and indices that lead to a value


def by_name(example: Example, module: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """Its arguments, and those of them that no keyword can pass, with all before them."""
    signature, (args, keywords) = signature_of(module), example.call
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise AuditError(
            f"Cannot use {example}: {error}. The parameters are ({', '.join(signature.parameters)})."
        ) from None
    named: dict[str, Any] = {}
    by_position: list[str] = []
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind == Parameter.VAR_POSITIONAL:
            named |= {f"{name}[{index}]": one for index, one in enumerate(value)}
        else:
            named |= value if kind == Parameter.VAR_KEYWORD else {name: value}
        if kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
            by_position = list(named)
    for place, value in leaves(named):
        try:
            if not isinstance(value, Tensor):
                copied(value)
        except Exception as error:
            raise AuditError(
                f"Cannot use {example}: its {place[0]} cannot be copied, "
                f"and audits never change the original: {error}"
            ) from None
    return named, by_position


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if type(value) is dict or isinstance(value, tuple | list):
        for key, part in value.items() if type(value) is dict else enumerate(value):
            yield from leaves(part, (*place, key))
    else:
        yield place, value


def rebuilt(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """New containers around the changed leaves."""
    if type(value) is dict:
        return {key: rebuilt(part, change, (*place, key)) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [rebuilt(part, change, (*place, index)) for index, part in enumerate(value)]
        return getattr(value, "_make", type(value))(parts)
    return change(place, value)


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    with CopyingAnyTensor():
        return copy.deepcopy(value)


def cycled(tensor: Tensor, axis: int, size: int, start: int = 0) -> Tensor:
    """`size` entries along an axis, going round when they run out."""
    steps = torch.arange(start, start + size, device=tensor.device)
    return tensor.detach().index_select(axis, steps % tensor.shape[axis])


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
