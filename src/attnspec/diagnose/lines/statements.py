"""The subject's source as statements: which holds a line, what decides whether it runs, and what it reads."""

import ast
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

Line = tuple[str, int]  # a file, and a number in it
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
STOPS = {"detach", "detach_", "data", "item", "no_grad", "inference_mode"}
MAXIMUM = re.compile(r"[\w.]+\.a?max\(.*")


@dataclass(frozen=True, eq=False)
class Statement:
    """Of one that holds a block, only the header."""

    file: str
    node: ast.stmt
    parent: "Statement | None"

    @property
    def line(self) -> Line:
        return self.file, self.node.lineno

    @cached_property
    def parts(self) -> list[ast.AST]:
        headers = (ast.expr, ast.withitem)
        children = (child for child in ast.iter_child_nodes(self.node) if isinstance(child, headers))
        return [part for child in children for part in ast.walk(child)]

    def names(self, use: type[ast.expr_context]) -> set[str]:
        """Attributes count, as `self.scale` does."""
        named = (part for part in self.parts if isinstance(part, ast.Name | ast.Attribute))
        return {ast.unparse(part) for part in named if isinstance(part.ctx, use)}

    @cached_property
    def reads(self) -> set[str]:
        return self.names(ast.Load) | (self.writes if isinstance(self.node, ast.AugAssign) else set())

    @cached_property
    def writes(self) -> set[str]:
        return self.names(ast.Store)

    def inside(self, *kinds: type[ast.stmt]) -> "Statement | None":
        outer = self.parent
        return outer if outer is None or isinstance(outer.node, kinds) else outer.inside(*kinds)

    @property
    def function(self) -> "Statement | None":
        return self.inside(*FUNCTIONS)

    @property
    def guard(self) -> "Statement | None":
        """The branch or loop that decides whether it runs."""
        outer = self.inside(ast.If, ast.For, ast.While, ast.Match, *FUNCTIONS)
        return None if outer is None or isinstance(outer.node, FUNCTIONS) else outer

    @property
    def stops_gradients(self) -> bool:
        """A maximum that only steadies a softmax needs none."""
        stops = (part for part in self.parts if isinstance(part, ast.Attribute) and part.attr in STOPS)
        return any(not MAXIMUM.fullmatch(ast.unparse(stop.value)) for stop in stops)

    def holds(self, *kinds: type[ast.expr]) -> bool:
        return any(isinstance(part, kinds) for part in self.parts)

    @property
    def is_a_branch(self) -> bool:
        return isinstance(self.node, ast.If)

    @property
    def is_code(self) -> bool:
        """A `def`, a `try` or a docstring holds nothing that could be wrong."""
        is_docstring = isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Constant)
        is_check = isinstance(self.node, ast.Assert | ast.Raise)
        return bool(self.parts) and not (is_docstring or is_check or isinstance(self.node, FUNCTIONS))


def statements_under(node: ast.AST, file: str, parent: Statement | None) -> Iterator[Statement]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield (statement := Statement(file, child, parent))
            yield from statements_under(child, file, statement)
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from statements_under(child, file, parent)


class Source:
    """Reads each file once."""

    def __init__(self) -> None:
        self.files: dict[str, dict[int, Statement]] = {}

    def of(self, file: str) -> dict[int, Statement]:
        """The innermost statement of each line."""
        if file not in self.files:
            linecache.checkcache(file)
            try:
                tree = ast.parse("".join(linecache.getlines(file)))
            except SyntaxError:  # such as a cell with IPython's own syntax
                tree = ast.parse("")
            self.files[file] = {
                number: statement
                for statement in statements_under(tree, file, None)
                for number in range(statement.node.lineno, (statement.node.end_lineno or 0) + 1)
            }
        return self.files[file]

    def at(self, line: Line) -> Statement | None:
        statement = self.of(line[0]).get(line[1])
        return statement if statement and statement.is_code else None

    def within(self, outer: Statement) -> list[Statement]:
        numbers = range(outer.node.lineno, (outer.node.end_lineno or 0) + 1)
        return list(dict.fromkeys(filter(None, (self.at((outer.file, number)) for number in numbers))))

    def definitions(self, statement: Statement, ran: list[Statement]) -> list[Statement]:
        """Where the names that it reads last got their values: earlier in its function, or else its class."""
        function, owner = statement.function, statement.inside(ast.ClassDef)
        earlier = [
            other
            for other in (self.within(function) if function else [])
            if other in ran and other.node.lineno < statement.node.lineno
        ]
        last = {name: other for other in self.within(owner) for name in other.writes} if owner else {}
        last = {name: other for name, other in last.items() if name.startswith("self.")}
        last |= {name: other for other in earlier for name in other.writes}
        return list(dict.fromkeys(last[name] for name in sorted(statement.reads & last.keys())))
