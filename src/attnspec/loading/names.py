"""The names that a piece of syntax binds and reads."""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Import = ast.Import | ast.ImportFrom


def executed(node: ast.AST, *, into_scopes: bool = True) -> Iterator[ast.AST]:
    """The nodes that run when `node` does, in order: not the bodies of its functions."""
    yield node
    closed = isinstance(node, Function) or (isinstance(node, ast.ClassDef) and not into_scopes)
    for field, value in ast.iter_fields(node):
        own_variable = isinstance(node, ast.comprehension) and field == "target" and not into_scopes
        if not (own_variable or (closed and field == "body")):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from executed(child, into_scopes=into_scopes)


def imported_by(node: Import) -> dict[str, str]:
    """Each name that an import binds, with the dotted name of what it stands for."""
    if isinstance(node, ast.ImportFrom):
        return {one.asname or one.name: f"{node.module or ''}.{one.name}" for one in node.names}
    tops = {one: one.name.partition(".")[0] for one in node.names}
    return {one.asname or top: one.name if one.asname else top for one, top in tops.items()}


def bound_by(*nodes: ast.AST) -> set[str]:
    """The names that they may bind in their own scope. A star import binds `*`."""
    names: set[str] = set()
    for node in (inner for outer in nodes for inner in executed(outer, into_scopes=False)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, Definition | ast.MatchAs | ast.MatchStar | ast.ExceptHandler) and node.name:
            names.add(node.name)
        elif isinstance(node, Import):
            names.update(imported_by(node))
    return names


def body_of(function: Function) -> list[ast.AST]:
    return [*function.body] if isinstance(function.body, list) else [function.body]


def arguments_of(function: Function) -> list[str]:
    given = function.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [one.arg for one in every if one]


def declared_global(node: ast.AST) -> set[str]:
    return {name for inner in ast.walk(node) if isinstance(inner, ast.Global) for name in inner.names}


def read_by(node: ast.AST) -> tuple[set[str], set[str]]:
    """The outer names that it reads as it runs, and those that its functions read when they are called."""
    now: set[str] = set()
    later: set[str] = set()
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        now.add(node.id)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        now.add(node.target.id)
    body = body_of(node) if isinstance(node, Function) else []
    for child in ast.iter_child_nodes(node):
        at_once, on_call = read_by(child)
        if child in body:
            later |= at_once | on_call
        else:
            now |= at_once
            later |= on_call
    if isinstance(node, Function):
        later -= (bound_by(*body) | set(arguments_of(node))) - declared_global(node)
    elif isinstance(node, Comprehension):
        variables = bound_by(*(loop.target for loop in node.generators))
        now, later = (now - variables) | read_by(node.generators[0].iter)[0], later - variables
    elif isinstance(node, ast.For):
        now = (now - bound_by(node.target)) | read_by(node.iter)[0]
    elif isinstance(node, ast.With):
        variables = bound_by(*node.items)
        now = (now - variables).union(*(read_by(item)[0] for item in node.items))
    return now, later


def dotted(node: ast.AST) -> str:
    """`a.b[0].c().d` as `a.b.c.d`. It starts with a dot if it does not start from a name."""
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript | ast.Starred):
        return dotted(node.value)
    if isinstance(node, ast.Call):
        return dotted(node.func)
    return node.id if isinstance(node, ast.Name) else ""
