"""Gradients by symbolic differentiation, so that no derivative in a trace rests on a remembered formula."""

from collections.abc import Callable, Mapping
from typing import Any

from sympy import Expr, Matrix, MatrixBase, Symbol, expand_mul


def free_matrix(name: str, rows: int, columns: int) -> Matrix:
    """A matrix of distinct real symbols."""
    return Matrix(rows, columns, lambda i, j: Symbol(f"{name}_{i}_{j}", real=True))


def gradients(function: Callable[..., Expr], at: Mapping[str, Any]) -> dict[str, Any]:
    """Differentiate the scalar `function(**at)` by each matrix or number `name`, giving `dname`."""
    free: dict[str, Any] = {}
    point: dict[Symbol, Expr] = {}
    for name, value in at.items():
        if isinstance(value, MatrixBase):
            free[name] = free_matrix(name, *value.shape)
            point.update(zip(free[name], value, strict=True))
        else:
            free[name] = Symbol(name, real=True)
            point[free[name]] = value
    scalar = function(**free)

    def slope(symbol: Symbol) -> Expr:
        return expand_mul(scalar.diff(symbol).xreplace(point))

    return {
        f"d{name}": symbols.applyfunc(slope) if isinstance(symbols, MatrixBase) else slope(symbols)
        for name, symbols in free.items()
    }
