"""Calls a JAX function on tensors, with gradients from its own autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch


def bridged(function: Callable[..., Any], tell: Callable[[str], object]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
        if not all(x.is_contiguous() for x in tensors.values()):
            raise TypeError("JAX arrays have no strides")
        live = {name: x for name, x in tensors.items() if x.requires_grad and torch.is_grad_enabled()}
        fixed = given | {name: to_array(x) for name, x in tensors.items() if name not in live}

        def of_live(*arrays: jax.Array) -> list[jax.Array]:
            named = fixed | dict(zip(live, arrays, strict=True))
            positional = [named.pop(index) for index in range(len(args))]
            results = jax.tree.leaves(function(*positional, **named))
            return [x for x in results if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)]

        tell("Tensors were copied to JAX arrays of the same dtype and back. Gradients came from jax.vjp.")
        if not live:
            return [to_tensor(x) for x in of_live()]
        return ThroughJax.apply(of_live, *live.values())  # type: ignore[no-untyped-call]

    return call


class ThroughJax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, ctx.pull_back = differentiating(jax.vjp, function, *map(to_array, tensors))
        return tuple(map(to_tensor, results))

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return None, *map(to_tensor, differentiating(ctx.pull_back, [to_array(x) for x in upstream]))


def differentiating(step: Callable[..., Any], *args: Any) -> Any:
    """JAX strips its own lines from a traceback, so what it refuses would look like a slip in this file."""
    try:
        return step(*args)
    except Exception as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            raise NotImplementedError(f"JAX cannot differentiate it: {error}") from error
        raise


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array)


def to_array(x: torch.Tensor) -> jax.Array:
    if x.dtype == torch.float64 and jax.dtypes.canonicalize_dtype("float64") != "float64":
        raise TypeError("JAX would narrow float64; set jax_enable_x64 to have it checked")
    return jnp.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format))


def to_tensor(x: jax.Array) -> torch.Tensor:
    return torch.from_dlpack(x).clone()  # type: ignore[attr-defined]
