"""Straight-line Python under construction: values as source, and the steps that an ending needs."""

import base64
import lzma
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import resolve_name

from attnspec.core.trial import LARGEST_SHOWN
from attnspec.repro import prelude

MOST_BYTES = 2**24  # of one tensor
MOST_LISTED = 512  # elements of a tensor that has a formula
IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|and|or|xor)__")
Source = Callable[[], str]  # most steps are never written, so their constants are never encoded


class Unwritable(BaseException):
    """No honest script can be made. Neither a law nor `subject_code` may catch this."""


@dataclass(frozen=True)
class Step:
    name: str | None  # what it defines
    source: Source
    effect: bool = False  # it changes something in place
    calls: bool = False  # it runs the subject


class Program:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.known: dict[int, tuple[Any, str]] = {}  # by id; holding each object keeps its id its own
        self.counts: Counter[str] = Counter()
        self.formula: Callable[[Tensor], str | None] = lambda tensor: None

    def knows(self, value: Any) -> bool:
        return id(value) in self.known

    def call_it(self, value: Any, expression: str) -> None:
        self.known[id(value)] = value, expression

    def define(self, stem: str, source: Source | str, *, effect: bool = False, calls: bool = False) -> str:
        self.counts[stem] += 1
        name = f"{stem}_{self.counts[stem]}"
        self.steps.append(Step(name, lambda: f"{name} = {text(source)}", effect, calls))
        return name

    def do(self, source: Source | str) -> None:
        self.steps.append(Step(None, lambda: text(source), effect=True))

    def surround(self, contexts: list[str]) -> None:
        """Put the latest step inside a `with`."""
        if contexts:
            self.precede(f"with {', '.join(contexts)}:", indent="    ")

    def precede(self, line: str, indent: str = "") -> None:
        step = self.steps.pop()
        self.steps.append(replace(step, source=lambda: f"{line}\n{indent}{step.source()}"))

    def spell(self, value: Any) -> Source:
        """Source for `value` as it is now."""
        if self.knows(value):
            expression = self.known[id(value)][1]
            return lambda: expression
        if isinstance(value, Tensor):
            return frozen(value, self.formula(value))
        if isinstance(value, SimpleNamespace):
            return self.call("types.SimpleNamespace", (), vars(value))
        if isinstance(value, torch.nn.Dropout):
            return self.call("torch.nn.Dropout", (value.p,), {})
        if isinstance(value, slice):
            return self.call("slice", (value.start, value.stop, value.step), {})
        if type(value) is dict:
            items = [(self.spell(key), self.spell(part)) for key, part in value.items()]
            return lambda: f"{{{', '.join(f'{key()}: {part()}' for key, part in items)}}}"
        if isinstance(value, tuple | list):
            parts, comma = [self.spell(part) for part in value], "," * (len(value) == 1)
            form = "[{}]" if isinstance(value, list) else f"({{}}{comma})"
            return lambda: form.format(", ".join(part() for part in parts))
        return lambda: plain(value)

    def call(self, function: str, args: Any, kwargs: dict[str, Any]) -> Source:
        parts = [("", self.spell(value)) for value in args]
        parts += [(f"{name}=", self.spell(value)) for name, value in kwargs.items()]
        return lambda: f"{function}({', '.join(prefix + part() for prefix, part in parts)})"

    def operation(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Source:
        name = resolve_name(func) or f"torch.Tensor.{func.__name__}"
        if not name.startswith("torch.Tensor."):
            return self.call(name, args, kwargs)
        owner, name = self.spell(args[0]), name.removeprefix("torch.Tensor")
        if name.endswith(".__get__"):
            return lambda: owner() + name.removesuffix(".__get__")
        if name == ".__getitem__":
            index = self.index(args[1])
            return lambda: f"{owner()}[{index()}]"
        method = self.call(name, args[1:], kwargs)
        return lambda: owner() + method()

    def index(self, index: Any) -> Source:
        if isinstance(index, tuple) and len(index) > 1:
            parts = [self.index(part) for part in index]
            return lambda: ", ".join(part() for part in parts)
        if isinstance(index, slice) and index.step is None:
            return lambda: ":".join("" if end is None else plain(end) for end in (index.start, index.stop))
        return self.spell(index)

    def lines(self, ending: str, steps: int, every_call: bool) -> list[str]:
        """Of the first `steps` steps, those that `ending` needs."""
        lines, needed = [ending], set(names_in(ending))
        for step in reversed(self.steps[:steps]):
            if step.effect or step.name in needed or (step.calls and every_call):
                lines.append(line := step.source())
                needed.update(names_in(line))
        return lines[::-1]


def text(source: Source | str) -> str:
    return source if isinstance(source, str) else source()


def names_in(source: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(r"\b\w+_\d+\b", source))


def plain(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, list):
        return f"[{', '.join(map(plain, value))}]"
    if type(value) in (bool, int, float, str, torch.dtype, torch.memory_format) or value in (None, ...):
        return repr(value)
    raise Unwritable(f"a script cannot build a {type(value).__name__}")


def frozen(tensor: Tensor, formula: str | None = None) -> Source:
    """Source for a tensor's present values, on its device and with its strides."""
    stored, view, grad = tensor.detach(), "", ".requires_grad_()" * tensor.requires_grad
    moved = "" if tensor.is_cpu else f".to({plain(tensor.device)})"
    layout = list(tensor.shape), list(tensor.stride()), tensor.storage_offset()
    if tensor.numel() and (not tensor.is_contiguous() or tensor.storage_offset()):
        stored = stored.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        view = f".as_strided{layout}"
    stored, device = stored.to("cpu", copy=True), tensor.device

    def source() -> str:
        if formula and stored.numel() > MOST_LISTED:
            wanted = stored.to(device).as_strided(*layout) if view else stored.to(device)
            if gives(formula, wanted):
                return formula + grad
        return literal(stored) + moved + view + grad

    return source


def gives(formula: str, wanted: Tensor) -> bool:
    def layout(t: Tensor) -> object:
        strides = None if t.is_contiguous() else t.stride()
        return t.dtype, t.device, t.requires_grad, t.storage_offset(), strides

    made = eval(formula, vars(prelude).copy())
    return layout(made) == layout(wanted) and made.equal(wanted)


def literal(tensor: Tensor) -> str:
    flat, shape, dtype = tensor.flatten(), list(tensor.shape), tensor.dtype
    if len(flat) != 1 and bool((flat == flat[:1]).all()):
        return f"torch.full({shape}, {plain(flat[0].item() if len(flat) else 0)}, dtype={dtype})"
    if len(flat) <= LARGEST_SHOWN:
        return f"torch.tensor({plain(tensor.tolist())}, dtype={dtype})"
    if tensor.nbytes > MOST_BYTES:
        raise Unwritable(f"a tensor of shape {shape} is too large for a script")
    data = bytearray(tensor.nbytes)
    torch.frombuffer(data, dtype=torch.uint8).view(dtype).copy_(flat)
    return f"unpack({base64.b85encode(lzma.compress(data, preset=1)).decode()!r}, {dtype}, {shape})"
