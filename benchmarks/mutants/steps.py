"""The one-step changes to a statement. They are mechanical: none knows what the auditor can notice."""

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise, permutations, product

from torch import Tensor

Edit = tuple[int, dict[ast.AST, ast.AST]]  # the line that changes, and each node with what takes its place

OTHER_OPERATOR = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
AXIS_KEYWORDS = {"dim", "axis", "dim0", "dim1", "start_dim", "end_dim"}
AXIS_POSITIONS = {  # among the arguments that follow the tensor
    **dict.fromkeys(["transpose", "swapaxes", "movedim", "flatten"], (0, 1)),
    **dict.fromkeys(["unsqueeze", "squeeze", "unbind", "unflatten", "cat", "concat", "stack"], (0,)),
    **dict.fromkeys(["softmax", "log_softmax", "sum", "mean", "cumsum", "amax", "flip", "gather"], (0,)),
    **dict.fromkeys(["chunk", "split", "repeat_interleave", "roll"], (1,)),
}
NAMESPACES = {"torch", "F", "nn.functional", "torch.nn.functional"}
NEIGHBOURS_IN_PATTERN = {
    "einsum": re.compile(r"(?=([a-zA-Z])( *)([a-zA-Z]))"),
    **dict.fromkeys(["rearrange", "repeat", "Rearrange"], re.compile(r"\b(?=(\w+)( +)(\w+))")),
}
SPELLINGS = [("q", "k", "v"), ("query", "key", "value"), ("queries", "keys", "values"), ("wq", "wk", "wv")]


def but(node: ast.AST, **fields: object) -> ast.AST:
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def called(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "attr", None) or getattr(node.func, "id", None)


def operands(call: ast.Call) -> list[ast.expr]:
    """The tensor first, whether the call is of a method or of a function."""
    is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func.value) not in NAMESPACES
    return [call.func.value, *call.args] if is_method else call.args


def operator(statement: ast.AST, function: ast.AST) -> Iterator[Edit]:
    for node in ast.walk(statement):
        match node:
            case ast.BinOp(op=op, right=right) | ast.AugAssign(op=op, value=right):
                if type(op) in OTHER_OPERATOR:
                    yield right.lineno, {node: but(node, op=OTHER_OPERATOR[type(op)]())}
            case ast.Compare(ops=ops):
                for i, op in enumerate(ops):
                    if type(op) in OTHER_OPERATOR:
                        changed = [*ops[:i], OTHER_OPERATOR[type(op)](), *ops[i + 1 :]]
                        yield node.comparators[i].lineno, {node: but(node, ops=changed)}
            case ast.UnaryOp(op=ast.USub() | ast.Invert()):
                yield node.lineno, {node: node.operand}


def axis(statement: ast.AST, function: ast.AST) -> Iterator[Edit]:
    """An axis becomes the one beside it, or two that are side by side in an order change places."""
    for call in filter(called, ast.walk(statement)):
        name, arguments = called(call), operands(call)[1:]
        axes = [keyword.value for keyword in call.keywords if keyword.arg in AXIS_KEYWORDS]
        axes += [arguments[i] for i in AXIS_POSITIONS.get(name, ()) if i < len(arguments)]
        for node in axes:
            text = ast.unparse(node)
            for by in (-1, 1):
                if re.fullmatch(r"-?\d+", text):
                    yield node.lineno, {node: ast.Constant(int(text) + by)}
                elif isinstance(node, ast.Name):
                    yield node.lineno, {node: ast.BinOp(node, ast.Add(), ast.Constant(by))}
        if name == "permute" and arguments:
            for one, other in pairwise(getattr(arguments[0], "elts", arguments)):
                yield one.lineno, {one: other, other: one}
        for node in call.args if name in NEIGHBOURS_IN_PATTERN else ():
            if isinstance(node, ast.Constant) and isinstance(pattern := node.value, str):
                for pair in NEIGHBOURS_IN_PATTERN[name].finditer(pattern):
                    changed = pattern[: pair.start()] + pair[3] + pair[2] + pair[1] + pattern[pair.end(3) :]
                    yield node.lineno, {node: ast.Constant(changed)}


def name_of(node: ast.AST) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")


def renamed(node: ast.AST, name: str) -> ast.AST:
    return but(node, id=name) if isinstance(node, ast.Name) else but(node, attr=name)


def counterparts(name: str) -> list[str]:
    """`key_states` has `query_states` and `value_states`."""
    words = name.split("_")
    return [
        "_".join(other if word == own else word for word in words)
        for spelling in SPELLINGS
        for own, other in permutations(spelling, 2)
        if own in words and other not in words
    ]


def qkv(statement: ast.AST, function: ast.AST) -> Iterator[Edit]:
    """One use of q, k or v becomes another of them, or two change places on one side of the statement."""
    uses = defaultdict(list)
    for node in ast.walk(statement):
        if counterparts(name_of(node)):
            uses[type(node.ctx), name_of(node)].append(node)
    known = set(map(name_of, ast.walk(function))) if uses else set()
    for (side, name), nodes in uses.items():
        for node, other in product(nodes, counterparts(name)):
            if side is ast.Load and other in known:
                yield node.end_lineno, {node: renamed(node, other)}
    for ((side, name), ones), ((other_side, other), others) in combinations(uses.items(), 2):
        if side is other_side and other in counterparts(name):
            swaps = {n: renamed(n, other) for n in ones} | {n: renamed(n, name) for n in others}
            yield min(node.end_lineno for node in swaps), swaps


def transposed_shape(tensor: Tensor, one: int = -2, other: int = -1) -> list[int]:
    shape = list(tensor.shape)
    shape[one], shape[other] = shape[other], shape[one]
    return shape


def permuted_shape(tensor: Tensor, *order: int | tuple[int, ...]) -> list[int]:
    return [tensor.shape[i] for i in (order if isinstance(order[0], int) else order[0])]


# Mutants call these. To read the shape off a real transpose would leave a second fault: an unused result.
SHAPES = {"transpose": transposed_shape, "t": transposed_shape, "permute": permuted_shape}


def reshape(statement: ast.AST, function: ast.AST) -> Iterator[Edit]:
    """A transpose or a permutation becomes a reshape to the same shape."""
    for node in ast.walk(statement):
        if called(node) in SHAPES and isinstance(node.func, ast.Attribute):
            method, shape, (tensor, *axes) = node.func, SHAPES[called(node)], operands(node)
        elif isinstance(node, ast.Attribute) and node.attr in ("T", "mT"):
            method, shape, tensor, axes = node, transposed_shape, node.value, []
        else:
            continue
        kept = ast.NamedExpr(ast.Name("_x", ast.Store()), tensor)
        sizes = ast.Call(ast.Name(shape.__name__, ast.Load()), [ast.Name("_x", ast.Load()), *axes], [])
        yield method.end_lineno, {node: ast.Call(but(method, value=kept, attr="reshape"), [sizes], [])}


def discard(statement: ast.AST, function: ast.AST) -> Iterator[Edit]:
    """`x = f(x)` becomes `f(x)`."""
    match statement:
        case ast.AugAssign(target=target, op=op, value=value):
            yield statement.lineno, {statement: ast.Expr(ast.BinOp(but(target, ctx=ast.Load()), op, value))}
        case ast.Assign(targets=[target], value=value):
            read = {ast.unparse(n) for n in ast.walk(value) if isinstance(n, ast.Name | ast.Attribute)}
            if set(map(ast.unparse, getattr(target, "elts", [target]))) <= read:
                yield statement.lineno, {statement: ast.Expr(value)}


# `axis` comes before `operator`, so that a change that both make is filed as one of an axis.
STEPS = {step.__name__: step for step in (axis, operator, qkv, reshape, discard)}
