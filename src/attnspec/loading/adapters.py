"""Gives unusual callables an ordinary call. Reproducers carry these, so they use nothing of ours."""

import inspect
from collections.abc import Callable

import torch


def applied(function: "type[torch.autograd.Function]") -> "Callable[..., object]":
    """`function.apply` with the signature of its `forward`. By itself it takes no keywords."""
    parameters = list(inspect.signature(function.forward).parameters.values())
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    if takes_context and parameters[0].kind != parameters[0].VAR_POSITIONAL:
        del parameters[0]
    signature = inspect.Signature([p for p in parameters if p.kind <= p.VAR_POSITIONAL])

    def apply(*args: object, **kwargs: object) -> object:
        call = signature.bind(*args, **kwargs)
        # `backward` owes a gradient for each argument, so defaults only fill the gaps.
        count = max((at + 1 for at, name in enumerate(signature.parameters) if name in kwargs), default=0)
        call.apply_defaults()
        return function.apply(*call.args[: max(count, len(args))])  # type: ignore[no-untyped-call]

    apply.__signature__, apply.__name__ = signature, function.__name__  # type: ignore[attr-defined]
    return apply


def first_keyword(module: torch.nn.Module) -> str | None:
    """The first parameter of its `forward`, if that cannot be given by position."""
    if not inspect.ismethod(forward := getattr(module, "forward", None)):
        return None
    first = next(iter(inspect.signature(forward).parameters.values()), None)
    return first.name if first and first.kind == first.KEYWORD_ONLY else None


def take_first_by_position(module: torch.nn.Module) -> None:
    """Let the module and its parts be given their input by position, even if `forward` wants a keyword."""
    for part in module.modules():
        if name := first_keyword(part):
            part.register_forward_pre_hook(
                lambda _, args, kwargs, name=name: ((), {name: args[0], **kwargs}) if args else None,
                with_kwargs=True,
            )
