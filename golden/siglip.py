"""The SigLIP loss and its gradients. Rows have whole lengths, which makes every cosine a fraction."""

from collections.abc import Iterator
from typing import Any

from sympy import Expr, Integer, Matrix, exp, eye, log, ones, sqrt

from .calculus import gradients
from .trace import Trace


def unit_rows(matrix: Matrix) -> Matrix:
    lengths = [sqrt(sum(a**2 for a in row)) for row in matrix.tolist()]
    return Matrix(*matrix.shape, lambda i, j: matrix[i, j] / lengths[i])


def pair_logits(x_unit: Matrix, y_unit: Matrix, log_temperature: Expr, bias: Expr) -> Matrix:
    return exp(log_temperature) * (x_unit * y_unit.T) + bias * ones(x_unit.rows)


def pair_labels(n: int) -> Matrix:
    return 2 * eye(n) - ones(n)


def sigmoid_loss(logits: Matrix, labels: Matrix) -> Expr:
    """Divide by n, not n²: the loss is per example, however many pairs each example is in."""
    return sum(log(1 + exp(-margin)) for margin in labels.multiply_elementwise(logits)) / logits.rows


def loss_of_unit_rows(x_unit: Matrix, y_unit: Matrix, log_temperature: Expr, bias: Expr) -> Expr:
    return sigmoid_loss(pair_logits(x_unit, y_unit, log_temperature, bias), pair_labels(x_unit.rows))


def loss(x: Matrix, y: Matrix, log_temperature: Expr, bias: Expr) -> Expr:
    return loss_of_unit_rows(unit_rows(x), unit_rows(y), log_temperature, bias)


def derive(id: str, note: str, x: Matrix, y: Matrix, log_temperature: Expr, bias: Expr) -> Trace:
    """Trace the loss. `dx` passes through the normalisation; `dx_unit` takes the unit rows as free."""
    rows = {"x": x, "y": y}
    units = {"x_unit": unit_rows(x), "y_unit": unit_rows(y)}
    scalars = {"log_temperature": log_temperature, "bias": bias}
    steps: dict[str, Any] = {
        **units,
        "logits": pair_logits(**units, **scalars),
        "loss": loss(**rows, **scalars),
        **gradients(lambda **free: loss(**free, **scalars), rows),
        **gradients(loss_of_unit_rows, units | scalars),
    }
    return Trace(id, "siglip", note, rows | scalars, steps)


def traces() -> Iterator[Trace]:
    yield derive(
        "siglip_single",
        "One pair and no negatives: a logit of 5 * 3/5 - 1 = 2. Shows a bias of the wrong sign.",
        x=Matrix([[3, 4]]),
        y=Matrix([[2, 0]]),
        log_temperature=log(5),
        bias=Integer(-1),
    )
    yield derive(
        "siglip_orthonormal",
        "Perfect pairs at the paper's starting t = 10, b = -10: log 2 for a match, almost 0 for the rest.",
        x=eye(3),
        y=eye(3),
        log_temperature=log(10),
        bias=Integer(-10),
    )
    yield derive(
        "siglip_generic",
        "Rows of unequal length and logits with no symmetry. Shows a wrong divisor, axis or tower.",
        x=Matrix([[3, 4], [-2, 0], [4, -3]]),
        y=Matrix([[0, 3], [-4, 3], [12, 5]]),
        log_temperature=log(3),
        bias=Integer(-1),
    )
