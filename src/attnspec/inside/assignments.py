"""The lines that compute an attribute. A recording misses them, since they ran when the module was built."""

import ast
import inspect
import textwrap
from collections.abc import Collection
from functools import cache

from torch import nn


@cache
def computations_in(kind: type) -> list[tuple[str, str]]:
    """Each name that the class's source gives the result of arithmetic, with the file:line."""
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
        if isinstance(node, ast.AugAssign) or any(isinstance(part, ast.BinOp) for part in ast.walk(node)):
            found += [(name, f"{file}:{first + node.lineno - 1}") for name in assigned]
    return found


def lines_that_compute(module: nn.Module, attributes: Collection[str]) -> list[str]:
    kinds = [kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and kind is not nn.Module]
    return [line for kind in kinds for name, line in computations_in(kind) if name in attributes]
