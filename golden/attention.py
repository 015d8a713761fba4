"""One head of attention. Keys are multiples of log 2, which makes every weight a fraction."""

from collections.abc import Iterator
from typing import Any

from sympy import Expr, Matrix, Rational, exp, log, ones, sqrt, tanh, zeros

from .calculus import gradients
from .trace import Trace


def band(queries: int, keys: int, left: int, right: int) -> Matrix:
    return Matrix(queries, keys, lambda i, j: 1 if i - left <= j <= i + right else 0)


def causal_mask(length: int) -> Matrix:
    return band(length, length, length, 0)


def attend(
    q: Matrix,
    k: Matrix,
    v: Matrix,
    mask: Matrix | None = None,
    bias: Matrix | None = None,
    scale: Expr | None = None,
    softcap: int | None = None,
    sinks: Matrix | None = None,
) -> dict[str, Any]:
    """Every step of attention. `scores` holds the scale and the bias but not the mask, so it is finite."""
    mask = ones(q.rows, k.rows) if mask is None else mask
    bias = zeros(q.rows, k.rows) if bias is None else bias
    scale = 1 / sqrt(q.cols) if scale is None else scale

    products = scale * q * k.T
    scores = (products if softcap is None else softcap * (products / softcap).applyfunc(tanh)) + bias
    masses = scores.applyfunc(exp).multiply_elementwise(mask)
    totals = [sum(masses.row(i)) + (0 if sinks is None else exp(sinks[0])) for i in range(q.rows)]
    weights = Matrix(q.rows, k.rows, lambda i, j: masses[i, j] / totals[i])
    return {"scores": scores, "weights": weights, "output": weights * v, "lse": [log(t) for t in totals]}


def derive(
    id: str,
    note: str,
    *,
    causal: bool = False,
    offset: int | None = None,
    window: tuple[int, int] | None = None,
    scale: Expr | None = None,
    softcap: int | None = None,
    **inputs: Matrix,
) -> Trace:
    """Trace the forward pass and, given `upstream`, the gradients of Σ upstream ⊙ output."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    mask = inputs.get("mask", ones(q.rows, k.rows))
    if causal:  # with an offset, or square: libraries differ on the rest
        mask = mask.multiply_elementwise(band(q.rows, k.rows, k.rows, offset or 0))
    if window:
        mask = mask.multiply_elementwise(band(q.rows, k.rows, *window))
    # Options are plain JSON, so choose a scale that a float holds exactly.
    given = {"causal": causal or None, "offset": offset, "window": window, "softcap": softcap}
    options = {name: x for name, x in (given | {"scale": scale and float(scale)}).items() if x is not None}
    fixed = {"mask": mask, "scale": scale, "softcap": softcap, "sinks": inputs.get("sinks")}

    def objective(**free: Matrix) -> Expr:
        return sum(attend(**free, **fixed)["output"].multiply_elementwise(inputs["upstream"]))

    point = {"q": q, "k": k, "v": v, "bias": inputs.get("bias", zeros(q.rows, k.rows))}
    steps = attend(**point, **fixed)
    if "upstream" in inputs:
        steps |= gradients(objective, point)
    return Trace(id, "attention", note, inputs, steps, options)


def traces() -> Iterator[Trace]:
    doubling = sqrt(2) * log(2)  # at width 2, adding this to q·k doubles a key's share
    q = Matrix([[1, 0], [0, 1], [1, -1]])
    k = Matrix([[1, 0], [0, 2], [-1, 1]]) * doubling
    v = Matrix([[2, 0], [0, 2], [4, 4]])
    bias = Matrix([[0, log(3), -log(2)], [log(5), -log(2), 0]])
    upstream = Matrix([[1, -2], [3, 1], [-1, 2]])

    yield derive(
        "retrieval",
        "Scores log 2, 0, 0 give weights 1/2, 1/4, 1/4. A wrong default scale changes them.",
        q=Matrix([[1, 0]]),
        k=Matrix([[doubling, 0], [0, 1], [0, -1]]),
        v=v,
    )
    yield derive(
        "causal",
        "Query i sees keys 0 to i, so the first output is the first value. Shows an edge that is off by one.",
        q=q,
        k=k,
        v=v,
        causal=True,
    )
    yield derive(
        "masked",
        "Each query loses a different key and the rest share its weight. Shows a flipped or transposed mask.",
        q=q,
        k=k,
        v=v,
        mask=Matrix([[1, 0, 1], [1, 1, 0], [0, 1, 1]]),
    )
    yield derive(
        "biased",
        "A bias of log c multiplies a key's share by c. Shows a bias that is scaled, or read as a mask.",
        q=q[:2, :],
        k=k,
        v=v,
        bias=bias,
    )
    yield derive(
        "explicit_scale",
        "A scale of 1/4 replaces 1/sqrt(2). Shows one that is ignored, inverted or applied on top.",
        q=q[:2, :],
        k=k / doubling * 4 * log(2),
        v=v,
        scale=Rational(1, 4),
    )
    yield derive(
        "offset",
        "Two queries after one cached key: query i sees keys 0 to i + 1. Shows the wrong causal corner.",
        q=q[:2, :],
        k=k,
        v=v,
        causal=True,
        offset=1,
    )
    yield derive(
        "window",
        "Each query sees itself and one key before it. Shows a window that is one key too wide or narrow.",
        q=q,
        k=k,
        v=v,
        causal=True,
        window=(1, 0),
    )
    yield derive(
        "softcap",
        "The cap comes after the scale and before the bias. Shows any other order.",
        q=q[:2, :],
        k=k,
        v=v,
        bias=bias,
        softcap=1,
    )
    yield derive(
        "sink",
        "A sink of log 4 takes half of the retrieval's weight. Shows one that is scaled or counted twice.",
        q=Matrix([[1, 0]]),
        k=Matrix([[doubling, 0], [0, 1], [0, -1]]),
        v=v,
        sinks=Matrix([log(4)]),
    )
    yield derive(
        "gradients",
        "Gradients of sum(upstream * output). With no bias given, dbias is the gradient of the scores.",
        q=q[:2, :],
        k=k,
        v=v,
        upstream=upstream[:2, :],
    )
    yield derive(
        "gradients_biased",
        "Gradients under a bias. Shows a backward pass that recomputes the weights without it.",
        q=q[:2, :],
        k=k,
        v=v,
        bias=bias,
        upstream=upstream[:2, :],
    )
    yield derive(
        "gradients_causal",
        "Nothing flows back through a hidden score, and the first query, with one key, has no gradient.",
        q=q,
        k=k,
        v=v,
        upstream=upstream,
        causal=True,
    )
