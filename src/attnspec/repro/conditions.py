"""Finds in a law's source the condition that made it fail."""

import ast
import linecache
import sys
from traceback import FrameSummary


def conditions_of(failed: FrameSummary) -> list[ast.expr]:
    """The test of the `assert`, or of the `if` around the `raise`, and the value of a name that it tests."""
    tree = ast.parse("".join(linecache.getlines(failed.filename)))
    for block in (getattr(node, part, None) for node in ast.walk(tree) for part in ("body", "orelse")):
        statements = block if isinstance(block, list) else []
        for before, statement in zip([None, *statements], statements, strict=False):
            if test := deciding_test(statement, failed.lineno or 0):
                tested = test.operand if isinstance(test, ast.UnaryOp) else test
                if isinstance(before, ast.Assign) and ast.unparse(before.targets[0]) == ast.unparse(tested):
                    return [test, before.value]
                return [test]
    return []


def deciding_test(statement: ast.stmt, line: int) -> ast.expr | None:
    if not isinstance(statement, ast.Assert | ast.If):
        return None
    last = statement.body[-1] if isinstance(statement, ast.If) else statement
    fails = last is statement or isinstance(last, ast.Raise)
    return statement.test if fails and last.lineno <= line <= (last.end_lineno or 0) else None


def overlaps(place: FrameSummary, node: ast.expr) -> bool:
    start, end = (
        (place.lineno or 0, place.colno or 0),
        (place.end_lineno or 0, place.end_colno or sys.maxsize),
    )
    return start < (node.end_lineno or 0, node.end_col_offset or 0) and (node.lineno, node.col_offset) < end


def starts_in(place: FrameSummary, node: ast.expr) -> bool:
    return overlaps(place, node) and (place.lineno or 0, place.colno or 0) >= (node.lineno, node.col_offset)
