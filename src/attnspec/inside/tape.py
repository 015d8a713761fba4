"""A forward pass as a graph of operations in which nothing is overwritten. `recorder.py` makes one."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

OPAQUE = "opaque"  # the name of a write that torch did not see, as by a Triton kernel
CUTS = {"slice", "select", "split", "split_with_sizes", "unbind"}
# These change no number, or only round it.
MOVES = CUTS | {"view", "unsafe_view", "reshape_alias", "as_strided", "squeeze", "unsqueeze", "expand"}
MOVES |= {"transpose", "permute", "t", "repeat", "cat", "stack", "index", "index_select", "gather"}
MOVES |= {"flip", "roll", "clone", "copy", "to_copy", "overwritten"}


@dataclass(eq=False, repr=False)
class Call:
    """One call of a module."""

    path: str
    module: nn.Module | None
    parent: "Call | None" = None
    returned: list["Value"] = field(default_factory=list)

    def lineage(self) -> Iterator["Call"]:
        """Itself, and then each call around it."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

    def holds(self, step: "Step | None") -> bool:
        return step is not None and self in step.call.lineage()


@dataclass(eq=False, repr=False)
class Value:
    tensor: Tensor
    step: "Step | None" = None  # None if it was there before the pass
    live: bool = False  # it is computed from the tokens
    learnt: frozenset[str] = frozenset()  # if it is not, the weights that it is computed from
    kept: bool = False  # something still held it after the pass
    readers: list["Step"] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Step:
    number: int
    name: str  # aten's, without the underscores of private and in-place forms
    function: Callable[..., list[Tensor]]  # leaves its arguments as they are
    args: tuple[Any, ...]  # with a `Value` for each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    call: Call
    lines: tuple[str, ...]  # the subject's file:line, and then those of its callers
    origin: tuple[int, ...]  # equal for the steps of one call into torch
    reduces: bool = False
    pointwise: bool = False
    results: list[Value] = field(default_factory=list)

    def arguments(self, known: Mapping[Value, Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """As they were recorded, but for the `known` values."""

        def filled(given: Any) -> Any:
            if isinstance(given, Value):
                return known.get(given, given.tensor)
            return [filled(part) for part in given] if isinstance(given, list | tuple) else given

        return [filled(given) for given in self.args], {n: filled(given) for n, given in self.kwargs.items()}


@dataclass(frozen=True)
class Naming:
    """A variable that is named for a role gets a value."""

    variable: str
    role: str  # "queries", "keys" or "values"
    value: Value
    lines: tuple[str, ...]  # where, and then the `return` of each call that handed it back


@dataclass(eq=False, repr=False)
class Tape:
    steps: list[Step] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # in the order in which they began
    given: list[Value] = field(default_factory=list)  # the tokens that the pass began with
    namings: list[Naming] = field(default_factory=list)


def in_order(steps: Iterable[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: step.number)


def upstream(values: Iterable[Value], enter: Callable[[Step], bool] = lambda _: True) -> list[Step]:
    """The steps that these are computed by, as far back as `enter` lets the search go."""
    found: set[Step] = set()
    pending = list(values)
    while pending:
        if (step := pending.pop().step) and step not in found and enter(step):
            found.add(step)
            pending += step.inputs
    return in_order(found)


def downstream(values: Iterable[Value], enter: Callable[[Step], bool] = lambda _: True) -> list[Step]:
    """The steps that are computed from these, as far on as `enter` lets the search go."""
    found: set[Step] = set()
    pending = list(values)
    while pending:
        for step in pending.pop().readers:
            if step not in found and enter(step):
                found.add(step)
                pending += step.results
    return in_order(found)


def lines_of(steps: Iterable[Step]) -> list[str]:
    """The line of each step, and then those from which the first was called."""
    stacks = [step.lines for step in steps if step.lines]
    return list(dict.fromkeys([*(stack[0] for stack in stacks), *(stacks[0][1:] if stacks else ())]))
