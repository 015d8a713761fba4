"""Multi-head self-attention. Every weight matrix is applied as x @ w."""

from collections.abc import Iterator
from typing import Any

from sympy import Matrix, log, sqrt

from .attention import attend
from .trace import Trace


def column_blocks(matrix: Matrix, count: int) -> list[Matrix]:
    width = matrix.cols // count
    return [matrix[:, i * width : (i + 1) * width] for i in range(count)]


def attend_by_heads(q: Matrix, k: Matrix, v: Matrix, wo: Matrix, heads: int) -> dict[str, Any]:
    """Every step after the projections. Head h owns the h-th block of columns."""
    blocks = (column_blocks(matrix, heads) for matrix in (q, k, v))
    results = [attend(*head) for head in zip(*blocks, strict=True)]
    outputs = [result["output"] for result in results]
    concatenated = Matrix.hstack(*outputs)
    return {
        "weights": [result["weights"] for result in results],
        "heads": outputs,
        "concatenated": concatenated,
        "output": concatenated * wo,
    }


def traces() -> Iterator[Trace]:
    # No matrix is symmetric and the heads share nothing, so a transpose or a swap changes the output.
    x = Matrix([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 1]])
    wq = Matrix([[1, 0, 0, 1], [0, 1, 1, 0], [1, 0, 1, 0], [0, 1, 0, -1]])
    wk = Matrix([[3, 0, 1, 0], [0, 1, 0, 3], [0, -1, 1, 0], [0, 0, 1, 0]]) * sqrt(2) * log(2)
    wv = Matrix([[2, 0, 6, 1], [0, 2, 0, 2], [4, 0, 0, 1], [0, 4, 0, 2]])
    wo = Matrix([[1, 0, 2, 0], [0, 1, 0, -1], [1, -1, 0, 0], [0, 2, 1, 1]])
    yield Trace(
        "two_heads",
        "mha",
        "For token 0, head 0 puts 4/5 on key 0 and head 1 puts 4/5 on key 1. They join as (2, 3/5, 3/5, 2).",
        inputs={"x": x, "wq": wq, "wk": wk, "wv": wv, "wo": wo},
        steps=attend_by_heads(x * wq, x * wk, x * wv, wo, heads=2),
        options={"heads": 2},
    )
