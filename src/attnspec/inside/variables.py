"""Watches the subject's variables that are named as queries, keys or values, to note what each is given."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from attnspec.core.autodiff import tensors_in
from attnspec.infer.vocabulary import role_in
from attnspec.inside.tape import Naming, Value


@cache
def named_variables(code: CodeType) -> dict[str, str]:
    return {name: role for name in (*code.co_varnames, *code.co_cellvars) if (role := role_in(name))}


def line_of(frame: FrameType, number: int | None = None) -> str:
    return f"{frame.f_code.co_filename}:{number or frame.f_lineno}"


@dataclass
class Scope:
    line: int  # the last that began
    held: dict[str, Value | None] = field(default_factory=dict)
    returns: list[tuple[str, list[Value | None]]] = field(default_factory=list)  # of its calls on that line


class Watcher:
    def __init__(
        self, value_of: Callable[[Tensor], Value | None], is_own: Callable[[FrameType], bool]
    ) -> None:
        self.value_of, self.is_own = value_of, is_own
        self.scopes: list[tuple[FrameType, Scope]] = []
        self.namings: list[Naming] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self.entered)
        try:
            yield
        finally:
            sys.settrace(before)
            self.scopes.clear()

    def entered(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        if not named_variables(frame.f_code) or not self.is_own(frame):
            return None
        callers = [line_of(caller) for caller, _ in self.scopes[-1:]]
        self.scopes.append((frame, scope := Scope(frame.f_lineno)))
        self.note(frame, scope, callers)
        return self.stepped

    def stepped(self, frame: FrameType, event: str, returned: Any) -> Any:
        scope = self.scopes[-1][1]
        self.note(frame, scope, [line_of(frame, scope.line)])
        if event == "return":
            self.scopes.pop()
            for _, caller in self.scopes[-1:]:
                caller.returns += [
                    *scope.returns,
                    (line_of(frame), list(map(self.value_of, tensors_in(returned)))),
                ]
        scope.line = frame.f_lineno
        return self.stepped

    def note(self, frame: FrameType, scope: Scope, lines: list[str]) -> None:
        variables, is_new = frame.f_locals, False
        for name, role in named_variables(frame.f_code).items():
            value = self.value_of(held) if isinstance(held := variables.get(name), Tensor) else None
            if value and value is not scope.held.get(name):
                handed_back = [line for line, values in scope.returns if value in values]
                self.namings.append(Naming(name, role, value, (*lines, *handed_back)))
                is_new = True
            scope.held[name] = value
        if is_new:
            scope.returns = []
