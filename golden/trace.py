"""The trace format: every value as an exact expression and as the float64 nearest to it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, TypeAlias

from sympy import Expr, Float, MatrixBase, Rational, sympify

FORMAT_VERSION = 1
DIGITS = 60

Exact: TypeAlias = "Expr | MatrixBase | int | list[Exact]"


@dataclass(frozen=True)
class Trace:
    """One worked example: what goes in, and every step on the way out."""

    id: str
    kind: Literal["attention", "mha", "decoder", "siglip", "rotary"]
    note: str
    inputs: Mapping[str, Exact]
    steps: Mapping[str, Exact]
    options: Mapping[str, object] = field(default_factory=dict)

    def to_json(self) -> str:
        """Lay the trace out with one matrix to a line, which `json.dumps` cannot do by itself."""
        header = {
            "format_version": FORMAT_VERSION,
            "id": self.id,
            "kind": self.kind,
            "note": self.note,
            "options": dict(self.options),
        }
        fields = {name: json.dumps(value) for name, value in header.items()}
        for section, values in (("inputs", self.inputs), ("steps", self.steps)):
            fields[section] = _block({name: _tensor(value) for name, value in values.items()})
        return _block(fields) + "\n"


def nearest_float(value: Expr) -> float:
    """Round correctly to float64, or raise if the digits computed do not settle which way to go."""
    if value.has(Float):
        raise ValueError(f"{value} holds a float, so it is not exact")
    if value.is_Rational:
        return float(Fraction(value.p, value.q))
    close = Rational(value.evalf(DIGITS, strict=True))
    slack = Fraction(1, 10 ** (DIGITS - 2))
    low, high = (float(Fraction(close.p, close.q) * (1 + side * slack)) for side in (-1, 1))
    if low != high:
        raise ValueError(f"{value} is too near the midpoint of two floats to round from {DIGITS} digits")
    return low


def _tensor(value: Exact) -> str:
    forms = {"exact": _nested(str, value), "decimal": _nested(nearest_float, value)}
    return _block({name: json.dumps(form, allow_nan=False) for name, form in forms.items()})


def _nested(convert: Callable[[Expr], object], value: Any) -> object:
    if isinstance(value, MatrixBase):
        value = value.tolist()
    if isinstance(value, list):
        return [_nested(convert, item) for item in value]
    return convert(sympify(value))


def _block(fields: Mapping[str, str]) -> str:
    body = ",\n".join(f"{json.dumps(name)}: {text}" for name, text in fields.items())
    return "{\n  " + body.replace("\n", "\n  ") + "\n}"
