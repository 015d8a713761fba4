"""Which lines of a library are a subject's attention source. Found by running it, the same way for all."""

import ast
import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import FrameType

from torch import nn

from benchmarks.mutants.mutant import lines_of, statements, tree_of

ATTENTION = re.compile(r"attention|attn|attend", re.IGNORECASE)
POSITIONS = re.compile(r"rotary|(\b|_)rope|alibi|sinusoidal|rel(ative)?_?pos", re.IGNORECASE)
SCALE = re.compile(r"scal(e|ing)|norm_factor")
# Caches, generic masks, configs and the choice of a backend serve attention, and are not part of it.
PLUMBING = re.compile(
    r"transformers\.(utils|integrations|(cache|masking|configuration|modeling)_utils)|diffusers\.utils"
)


@cache
def scale_lines(file: str) -> set[int]:
    """The lines of assignments to a scale."""
    return {
        line
        for statement, _ in statements(tree_of(file))
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
        and SCALE.search(ast.unparse(statement).partition("=")[0])
        for line in lines_of(statement)
    }


def is_source(frame: FrameType | None, package: str) -> bool:
    """Whether the line that the frame is at belongs to attention or positions, or was called by one."""
    if frame is None:
        return False
    code, owner = frame.f_code, frame.f_locals.get("self")
    if not is_in(frame, package):
        return is_source(frame.f_back, package)
    if "Config" in code.co_qualname:  # it validates the settings of positions, and computes none
        return False
    if POSITIONS.search(code.co_qualname):
        return True
    if not isinstance(owner, nn.Module):
        return is_source(frame.f_back, package)
    if not ATTENTION.search(type(owner).__name__):
        return False
    if code.co_name == "__init__":
        return frame.f_lineno in scale_lines(code.co_filename)
    return code.co_name == "forward" or is_source(frame.f_back, package)


def is_in(frame: FrameType, package: str) -> bool:
    module = frame.f_globals.get("__name__", "")
    is_generated = frame.f_code.co_filename.startswith("<")  # such as the `__init__` of a dataclass
    return module.partition(".")[0] == package and not PLUMBING.match(module) and not is_generated


@contextlib.contextmanager
def source_lines(package: str) -> Iterator[dict[str, set[int]]]:
    """Gathers, for each file, the lines of attention source that run."""
    lines = defaultdict(set)

    def trace(frame: FrameType, event: str, _: object) -> object:
        if not is_in(frame, package):
            return None
        if event == "line" and is_source(frame, package):
            lines[frame.f_code.co_filename].add(frame.f_lineno)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(previous)
