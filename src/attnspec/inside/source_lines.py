"""Lines that a recording cannot show: those that set an attribute, and those inside a long statement."""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Collection
from functools import cache, lru_cache

from torch import nn

from attnspec.infer.vocabulary import role_in

SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return, ast.Lambda)  # these hold no block


@cache
def assignments_in(kind: type) -> list[tuple[str, str, bool]]:
    """Each name that the class assigns, with the file:line and whether arithmetic gives the value."""
    try:
        lines, first = inspect.getsourcelines(kind)
        tree, file = ast.parse(textwrap.dedent("".join(lines))), inspect.getfile(kind)
    except (OSError, TypeError, SyntaxError):  # it has no source, as in a prompt
        return []
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            assigned = [getattr(target, "attr", getattr(target, "id", "")) for target in targets]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "register_buffer" and node.args:
            assigned = [getattr(node.args[0], "value", "")]
        else:
            continue
        computes = isinstance(node, ast.AugAssign) or any(
            isinstance(one, ast.BinOp) for one in ast.walk(node)
        )
        found += [(name, f"{file}:{first + node.lineno - 1}", computes) for name in assigned]
    return found


def lines_that_assign(module: nn.Module, attributes: Collection[str]) -> list[str]:
    """Those with arithmetic first."""
    kinds: list[type] = [
        kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and kind is not nn.Module
    ]
    found = [one for kind in kinds for one in assignments_in(kind) if one[0] in attributes]
    return [line for _, line, _ in sorted(found, key=lambda one: not one[2])]


def mentions(place: str, roles: Collection[str]) -> list[str]:
    """In the statement at this file:line, the lines that read something named for one of these roles."""
    file, _, number = place.rpartition(":")
    try:
        tree = parsed("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may hold magics
        return []
    holders = [node for node in ast.walk(tree) if isinstance(node, SIMPLE)]
    around = [node for node in holders if node.lineno <= int(number) <= (node.end_lineno or 0)]
    parts = [part for node in around[-1:] for part in ast.walk(node)]  # the innermost comes last
    read = [
        part
        for part in parts
        if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load)
    ]
    named = (part for part in read if role_in(part.id if isinstance(part, ast.Name) else part.attr) in roles)
    return [f"{file}:{line}" for line in sorted({part.lineno for part in named})]


@lru_cache(maxsize=4)
def parsed(source: str) -> ast.Module:
    return ast.parse(source)
