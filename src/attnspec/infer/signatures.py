"""The parameters of a callable, which say how to call it and nothing about whether it is right."""

import functools
import inspect
import keyword
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch

from attnspec.core.torch_private import schema_of

REQUIRED = Parameter.empty


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if isinstance(function, functools.partial) and schema_of(function.func):
        stand_in = documented(function.func)
        stand_in.__signature__ = signature_of(function.func)  # type: ignore[attr-defined]
        function = functools.partial(stand_in, *function.args, **function.keywords)
    if schema := schema_of(function):
        is_method = isinstance(function, torch.ScriptMethod)
        return declared(schema.arguments[1:] if is_method else schema.arguments)
    try:
        return inspect.signature(function)
    except ValueError:
        if isinstance(function, functools.partial):
            stand_in = documented(function.func)
            return inspect.signature(functools.partial(stand_in, *function.args, **function.keywords))
        return inspect.signature(documented(function))


def declared(arguments: "list[torch.Argument]") -> inspect.Signature:
    parameters = [
        Parameter(
            argument.name + "_" * keyword.iskeyword(argument.name),
            Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else REQUIRED,
            annotation=str(argument.type),
        )
        for argument in arguments
    ]
    # Unlike Python, a schema may require an argument after one that has a default.
    return inspect.Signature(parameters, __validate_parameters__=False)


def documented(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Builtins have no signature to inspect, but by custom their docstring opens with one."""
    match = re.match(r"\s*\w+\(([^()]*)\)", builtin.__doc__ or "")
    try:
        stand_in: Callable[..., Any] = eval(
            f"(lambda {match[1] if match else '?'}: None)", {"__builtins__": {}}
        )
    except (SyntaxError, NameError):
        return lambda *args, **kwargs: None
    return stand_in


def parameters_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Each named parameter with its default, or `REQUIRED`."""
    parameters = signature_of(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def keyword_only(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in signature_of(function).parameters.values() if p.kind == p.KEYWORD_ONLY]


def positional_only(function: Callable[..., Any]) -> list[str]:
    return [p.name for p in signature_of(function).parameters.values() if p.kind == p.POSITIONAL_ONLY]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind == p.VAR_KEYWORD for p in signature_of(function).parameters.values())
