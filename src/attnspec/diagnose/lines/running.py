"""Runs one case, and notes which of the subject's own lines it ran."""

import contextlib
import sys
import trace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from attnspec.core.bridges import bridges
from attnspec.core.cases import Case
from attnspec.core.installed import is_installed
from attnspec.core.laws import Body
from attnspec.core.raising import SUBJECTS_OF_OURS
from attnspec.core.subject import Subject
from attnspec.core.trial import Watcher, trial
from attnspec.diagnose.lines.statements import Line
from attnspec.infer.attempt import fails

PLUMBING = {"torch", "jax", "jaxlib", "numpy", "ml_dtypes", *sys.stdlib_module_names} - {"__main__"}


@dataclass(frozen=True)
class Run:
    failed: bool | None
    lines: list[Line]  # in the order of their first run
    arguments: dict[str, Any]  # as a counterexample shows them


@cache
def is_library(file: str) -> bool:
    return is_installed(Path(file)) or file.startswith("<frozen")


class LineCounter(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.tracer = trace.Trace(count=True, trace=False)
        self.home: str | None = None  # the package of the first function that is not mere plumbing

    def entering(self, frame: FrameType, event: str, argument: Any) -> Any:
        """`Trace`'s own filter skips notebook cells, and takes files of one name for one file."""
        module = str(frame.f_globals.get("__name__", ""))
        package, installed = module.partition(".")[0], is_library(frame.f_code.co_filename)
        is_engine = package == "attnspec" and not module.startswith(SUBJECTS_OF_OURS)
        if is_engine or module in bridges().values() or (installed and package in PLUMBING):
            return None
        self.home = self.home or package
        return self.tracer.localtrace if package == self.home or not installed else None

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with self.outer.calling():
            theirs = sys.gettrace()  # a debugger's, or a coverage run's
            sys.settrace(self.entering)
            try:
                yield
            finally:
                sys.settrace(theirs)


def run(body: Body, subject: Subject, case: Case) -> Run:
    counter = LineCounter()
    with counter.watching(), trial(case) as seen:
        failed = fails(body, subject, case)
    arguments = {name: value for call in seen.calls for name, value in call.items()}
    return Run(failed, list(counter.tracer.results().counts), arguments)
