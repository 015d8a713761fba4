"""The arguments of a real call: those that the user gave, or those of a `get_inputs()` beside the target."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.loading.scripts import sparing_scripts
from attnspec.loading.targets import beside_the_target, explained, load

FORMS = "a tensor, a tuple or list of arguments, a dict of keywords, or a function that returns one of those"


@dataclass
class Example:
    """It is made when first read, because one that is merely found may be huge and of no use."""

    given: Any  # a target, or a live value
    asked: bool = True  # by the user; one that was found beside the target may be meant for something else

    def __str__(self) -> str:
        return f"the example {self.given}" if isinstance(self.given, str) else "the example"

    @cached_property
    def call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        import torch

        from attnspec.core.defaults import their_defaults

        with torch.random.fork_rng(devices=[]), their_defaults():
            torch.default_generator.manual_seed(0)  # every worker makes the same
            value = load(self.given) if isinstance(self.given, str) else self.given
            if callable(value) and not isinstance(value, torch.nn.Module):
                value = self.made_by(value)
        match value:
            case torch.Tensor():
                return (value,), {}
            case (tuple() | list() as args, Mapping() as keywords):
                return tuple(args), dict(keywords)
            case tuple() | list():
                return tuple(value), {}
            case Mapping():
                return (), dict(value)
        raise AuditError(f"Cannot use {self}: it is of type {type(value).__name__}. It must be {FORMS}.")

    def made_by(self, function: Any) -> Any:
        try:
            with sparing_scripts():
                return function()
        except (Exception, SystemExit) as error:
            raise AuditError(f"Making {self} failed: {explained(error)}") from None


def with_example(options: Options, thing: Any = None) -> Options:
    """Options whose `example` is an `Example` or None. `thing` is what a target has just loaded."""
    if isinstance(options.example, Example):
        return options
    if options.example is not None:
        return replace(options, example=Example(options.example))
    found = beside_the_target(thing, "get_inputs")
    return replace(options, example=Example(found, asked=False)) if found else options
