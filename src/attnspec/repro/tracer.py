"""Writes down the torch operations that a law applies to what the subject touched. The rest are constants."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, resolve_name

from attnspec.core.autodiff import tensors_in
from attnspec.repro.program import Program, Source, Unwritable, plain

IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|and|or|xor)__")
BLIND = re.compile(r".*_like|grad")  # to values; `grad` is the oracle's own


@dataclass(frozen=True)
class Question:
    """A law read something out of a tensor, at this line."""

    source: Source
    answer: Any
    line: int


class Tracer(TorchFunctionMode):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.questions: dict[FrameType, Question] = {}  # the latest that each frame asked
        self.active = True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves torch's stack of modes, because any mode turns off the fast paths of torch's modules."""
        self.active = False
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]
            self.active = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, program = kwargs or {}, self.program
        name, given = getattr(func, "__name__", ""), tensors_in([args, kwargs])
        # Gradients flow back through whatever happens to a leaf on its way to the subject.
        leaves = [t for t in given if t.requires_grad and t.is_leaf and not isinstance(t, nn.Parameter)]
        followed = [t for t in given if program.knows(t) and not isinstance(t, nn.Parameter)]
        if not (followed or leaves) or BLIND.fullmatch(name) or self.decided(name, given):
            return func(*args, **kwargs)
        effect = bool(IN_PLACE.fullmatch(name))
        if effect and not program.knows(given[0]) and given[0]._base is not None:
            raise Unwritable("the law writes a result into a view of another tensor")
        for tensor in leaves + given[:effect]:
            if not program.knows(tensor):
                program.call_it(tensor, program.define("input", program.spell(tensor)))
        source = self.source(func, args, kwargs)
        result = func(*args, **kwargs)
        if effect:
            program.do(source)
        elif isinstance(result, Tensor):
            if not any(result is tensor for tensor in followed):
                program.call_it(result, program.define("t", source))
        elif parts := tensors_in(result):
            whole = program.define("t", source)
            for index, part in enumerate(parts):
                program.call_it(part, f"{whole}[{index}]")
        elif isinstance(result, bool | torch.dtype | torch.Size):
            frame = sys._getframe(1)
            self.questions[frame] = Question(source, result, frame.f_lineno)
        return result

    def decided(self, name: str, given: list[Tensor]) -> bool:
        """Whether this is `True | anything`, which would drag a whole oracle into the script."""
        constants = (t for t in given if t.dtype == torch.bool and not self.program.knows(t))
        return name == "__or__" and any(bool(t.all()) for t in constants)

    def source(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Source:
        name = resolve_name(func) or f"torch.Tensor.{func.__name__}"
        if not name.startswith("torch.Tensor."):
            return self.program.call(name, args, kwargs)
        owner, name = self.program.spell(args[0]), name.removeprefix("torch.Tensor")
        if name.endswith(".__get__"):
            return lambda: owner() + name.removesuffix(".__get__")
        if name == ".__getitem__":
            index = self.index(args[1])
            return lambda: f"{owner()}[{index()}]"
        method = self.program.call(name, args[1:], kwargs)
        return lambda: owner() + method()

    def index(self, index: Any) -> Source:
        if isinstance(index, tuple) and len(index) > 1:
            parts = [self.index(part) for part in index]
            return lambda: ", ".join(part() for part in parts)
        if isinstance(index, slice) and index.step is None:
            return lambda: ":".join("" if end is None else plain(end) for end in (index.start, index.stop))
        return self.program.spell(index)
