"""Writes down the torch operations that a law applies to what the subject touched. The rest are constants."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnspec.core.autodiff import tensors_in
from attnspec.core.torch_private import is_view
from attnspec.repro.formulas import Formulas
from attnspec.repro.program import IN_PLACE, Program, Source, Unwritable

BLIND = re.compile(r".*_like|grad")  # to values; `grad` is the oracle's own


class Interrupted(BaseException):
    """Raised in place of an answer. Neither a law nor `subject_code` may catch this."""


@dataclass(frozen=True)
class Question:
    """A law read something out of a tensor."""

    source: Source
    answer: bool | torch.dtype | torch.Size
    steps: int  # of the program, before it

    def as_answered(self) -> str:
        """A condition that holds while the answer is the same."""
        asked = self.source().removesuffix(".__bool__()")
        if isinstance(self.answer, bool):
            return asked if self.answer else f"not {asked}"
        return f"{asked} == {self.answer!r}"


class Tracer(TorchFunctionMode):
    def __init__(self, program: Program, interrupt_at: int | None = None) -> None:
        super().__init__()
        self.program, self.interrupt_at = program, interrupt_at
        self.questions: list[Question] = []
        self.handled = sys.exception()  # while a law handles any other, it only explains a failure
        self.active = True
        self.formulas = Formulas()
        program.formula = self.formulas.of.get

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
            result = func(*args, **kwargs)
            if name != "requires_grad_":
                self.formulas.note(func, args, kwargs, result)
            return result
        effect = bool(IN_PLACE.fullmatch(name))
        if effect and not program.knows(given[0]) and is_view(given[0]):
            raise Unwritable("the law writes a result into a view of another tensor")
        for tensor in leaves + given[:effect]:
            if not program.knows(tensor):
                program.call_it(tensor, program.define("input", program.spell(tensor)))
        source = program.operation(func, args, kwargs)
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
        elif isinstance(result, bool | torch.dtype | torch.Size) and sys.exception() is self.handled:
            if len(self.questions) == self.interrupt_at:
                raise Interrupted
            self.questions.append(Question(source, result, len(program.steps)))
        return result

    def decided(self, name: str, given: list[Tensor]) -> bool:
        """Whether this is `True | anything`, which would drag a whole oracle into the script."""
        constants = (t for t in given if t.dtype == torch.bool and not self.program.knows(t))
        return name == "__or__" and any(bool(t.all()) for t in constants)
