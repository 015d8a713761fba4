"""Mutants of a source file, and how one takes the place of the loaded code. No file is written."""

import __future__

import ast
import contextlib
import gc
import tokenize
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FunctionType

from benchmarks.mutants.steps import SHAPES, STEPS, but

Place = tuple[str, int, int, int, int]  # names a node of a file's tree, in any process


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    span: tuple[int, int]  # the first and last lines of its statement
    step: str
    before: str
    after: str
    swaps: Mapping[Place, ast.AST] = field(compare=False, repr=False)


@cache
def tree_of(file: str) -> ast.Module:
    with tokenize.open(file) as source:
        return ast.parse(source.read(), file)


def place_of(node: ast.AST) -> Place | None:
    if not hasattr(node, "lineno"):
        return None
    return type(node).__name__, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def rebuilt(node: object, swaps: Mapping[Place, ast.AST]) -> object:
    """A copy with the swaps made. Every node keeps its line."""
    if isinstance(node, list):
        return [rebuilt(item, swaps) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if (place := place_of(node)) in swaps:
        return ast.copy_location(rebuilt(swaps[place], {}), node)
    return but(node, **{name: rebuilt(value, swaps) for name, value in ast.iter_fields(node)})


def statements(node: ast.AST, function: ast.AST | None = None) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each simple statement that computes, and each head of a branch or loop, with its function."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.Return() | ast.Expr() if function:
                yield child, function
            case ast.If(test=head) | ast.While(test=head) | ast.For(iter=head) if function:
                yield head, function
        if not isinstance(child, ast.expr):
            yield from statements(child, child if isinstance(child, ast.FunctionDef) else function)


def lines_of(node: ast.AST) -> range:
    return range(node.lineno, node.end_lineno + 1)


def mutants_in(file: str, lines: Collection[int]) -> list[Mutant]:
    """Every distinct mutant of the statements that have one of these lines."""
    mutants = {}
    for statement, function in statements(tree_of(file)):
        if not any(line in lines for line in lines_of(statement)):
            continue
        before, span = ast.unparse(statement), (statement.lineno, statement.end_lineno)
        for name, step in STEPS.items():
            for line, edit in step(statement, function):
                swaps = {place_of(old): new for old, new in edit.items()}
                after = ast.unparse(rebuilt(statement, swaps))
                if after != before:
                    mutants.setdefault((span, after), Mutant(file, line, span, name, before, after, swaps))
    return list(mutants.values())


def around(line: int, scope: ast.AST) -> ast.AST:
    """Only the classes and the function that hold the line, which is far quicker to compile than the file."""
    inner = next(node for node in scope.body if line in lines_of(node))
    return but(scope, body=[around(line, inner) if isinstance(inner, ast.ClassDef) else inner])


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


@cache
def functions_of(file: str) -> list[FunctionType]:
    """The function objects themselves, so it does not matter which decorators and registries hold them."""
    return [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename == file]


@contextlib.contextmanager
def applied(mutant: Mutant) -> Iterator[None]:
    """Build the subject inside this, since the mutated line may be one that runs at construction."""
    tree = ast.fix_missing_locations(rebuilt(around(mutant.line, tree_of(mutant.file)), mutant.swaps))
    # Annotations are left unevaluated, as they are in a file that asks for that.
    compiled = compile(tree, mutant.file, "exec", __future__.annotations.compiler_flag)
    codes = {(code.co_qualname, code.co_firstlineno): code for code in codes_in(compiled)}
    with contextlib.ExitStack() as undo:
        for function in functions_of(mutant.file):
            old = function.__code__
            if new := codes.get((old.co_qualname, old.co_firstlineno)):
                function.__code__ = new
                undo.callback(setattr, function, "__code__", old)
                for shape in SHAPES.values():
                    function.__globals__[shape.__name__] = shape
                    undo.callback(function.__globals__.pop, shape.__name__, None)
        yield
