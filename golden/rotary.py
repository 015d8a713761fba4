"""Rotary positions: the turn of q and k, and the frequencies and gain of each scheme."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sympy import Expr, Integer, Matrix, Max, Min, Rational, ceiling, cos, floor, log, pi, sin, sqrt

from .trace import Trace

PAIRINGS = ("halves", "neighbours")


def plane(angle: Expr) -> Matrix:
    """Turns a column anticlockwise."""
    return Matrix([[cos(angle), -sin(angle)], [sin(angle), cos(angle)]])


def turn(
    x: Matrix,
    positions: Sequence[Expr | int],
    frequencies: Sequence[Expr],
    pairing: str,
    plane: Callable[[Expr], Matrix] = plane,
) -> Matrix:
    """Each row is one token's head. Channels beyond the pairs stay as they are."""
    turned = Matrix(x)
    for row, position in enumerate(positions):
        for m, frequency in enumerate(frequencies):
            a, b = (m, m + len(frequencies)) if pairing == "halves" else (2 * m, 2 * m + 1)
            turned[row, a], turned[row, b] = plane(position * frequency) * Matrix([x[row, a], x[row, b]])
    return turned


def plain(base: Expr, width: int) -> list[Expr]:
    return [base ** Rational(-2 * m, width) for m in range(width // 2)]


def linear(base: Expr, factor: Expr, width: int) -> list[Expr]:
    return [frequency / factor for frequency in plain(base, width)]


def ntk(base: Expr, factor: Expr, width: int) -> list[Expr]:
    return plain(base * factor ** Rational(width, width - 2), width)


def dynamic(base: Expr, factor: Expr, context: Expr, positions: Expr, width: int) -> list[Expr]:
    return ntk(base, factor * Max(positions, context) / context - (factor - 1), width)


def yarn(
    base: Expr, factor: Expr, context: Expr, fast: Expr, slow: Expr, width: int, *, truncate: bool
) -> list[Expr]:
    low, high = (width * log(context / (2 * pi * turns)) / (2 * log(base)) for turns in (fast, slow))
    low, high = (floor(low), ceiling(high)) if truncate else (low, high)
    low, high = Max(low, 0), Min(high, width - 1)
    ramp = [Min(Max((m - low) / (high - low), 0), 1) for m in range(width // 2)]
    return [f * (1 - r) + f * r / factor for f, r in zip(plain(base, width), ramp, strict=True)]


def llama3(base: Expr, factor: Expr, context: Expr, fast: Expr, slow: Expr, width: int) -> list[Expr]:
    def stretched(frequency: Expr) -> Expr:
        wavelength = 2 * pi / frequency
        if wavelength < context / fast:
            return frequency
        if wavelength > context / slow:
            return frequency / factor
        kept = (context / wavelength - slow) / (fast - slow)
        return kept * frequency + (1 - kept) * frequency / factor

    return [stretched(frequency) for frequency in plain(base, width)]


def proportional(base: Expr, factor: Expr, width: int, head_width: int) -> list[Expr]:
    return [base ** Rational(-2 * m, head_width) / factor for m in range(width // 2)]


def turn_trace(name: str, pairing: str, head_width: int, note: str) -> Trace:
    # No two entries play the same part, and the positions skip one, so a row's index is not its position.
    q = Matrix([[1, 2, 0, -1, 3, 1], [2, -1, 1, 3, 0, 2], [-1, 1, 2, 1, 1, -2]])[:, :head_width]
    k = Matrix([[3, 1, -2, 1, 1, 0], [1, 0, 2, -3, 2, 1], [2, 3, 1, -1, -1, 1]])[:, :head_width]
    base, positions = Integer(16), [0, 1, 3]
    turned_q, turned_k = (turn(x, positions, plain(base, 4), pairing) for x in (q, k))
    return Trace(
        f"rotary_{name}",
        "rotary",
        note,
        inputs={"q": q, "k": k, "positions": [*positions], "base": base},
        steps={"turned_q": turned_q, "turned_k": turned_k, "scores": turned_q * turned_k.T},
        options={"pairing": pairing, "turned": 4},
    )


def scheme_trace(
    name: str, scheme: Callable[..., list[Expr]], note: str, options: dict[str, Any], **numbers: int
) -> Trace:
    """With base 10000 and 8 turned channels, the plain frequencies are powers of ten."""
    inputs = {role: Integer(number) for role, number in {"base": 10000, **numbers}.items()}
    options = {"width": 8} | options
    frequencies = scheme(**{role: x for role, x in inputs.items() if role != "mscale"}, **options)
    gain = 1 + inputs.get("mscale", 1) * log(inputs["factor"]) / 10 if scheme is yarn else 1
    steps = {"frequencies": frequencies, "gain": gain}
    return Trace(f"rotary_{name}", "rotary", note, inputs, steps, {"scheme": scheme.__name__} | options)


def longrope_trace() -> Trace:
    base, factor, context = Integer(10000), Integer(32), Integer(4096)
    factors = [1, Rational(3, 2), 8, 32]
    return Trace(
        "rotary_longrope",
        "rotary",
        "Each pair has its own factor. The gain is the root of 1 + 5/12.",
        inputs={"base": base, "factors": factors, "factor": factor, "context": context},
        steps={
            "frequencies": [f / own for f, own in zip(plain(base, 8), factors, strict=True)],
            "gain": sqrt(1 + log(factor) / log(context)),
        },
        options={"scheme": "longrope", "width": 8},
    )


def traces() -> Iterator[Trace]:
    yield turn_trace("halves", "halves", 4, "Channel 0 turns with 2 at frequency 1, and 1 with 3 at 1/4.")
    yield turn_trace("neighbours", "neighbours", 4, "Channel 0 turns with 1, and 2 with 3.")
    yield turn_trace("partial_halves", "halves", 6, "The halves are those of the 4 turned channels of 6.")
    yield turn_trace("partial_neighbours", "neighbours", 6, "The last 2 channels of 6 stay as they are.")
    yield scheme_trace("plain", plain, "Each pair is ten times slower than the one before.", {})
    yield scheme_trace("linear", linear, "Every pair is slowed by the factor.", {}, factor=4)
    yield scheme_trace("ntk", ntk, "The first pair is kept, and the last is slowed by 8.", {}, factor=8)
    note = "Inside the context it is plain."
    yield scheme_trace("dynamic_within", dynamic, note, {}, factor=2, context=64, positions=40)
    note = "At 288 positions the stretch is 2 * 288/64 - 1 = 8."
    yield scheme_trace("dynamic_beyond", dynamic, note, {}, factor=2, context=64, positions=288)
    ramp = {"factor": 8, "context": 4096, "fast": 32, "slow": 1}
    yield scheme_trace("yarn", yarn, "The ramp runs from pair 1 to pair 3.", {"truncate": True}, **ramp)
    note = "The ramp runs from 1.31 to 2.81, and the logarithm in the gain counts twice."
    yield scheme_trace("yarn_untruncated", yarn, note, {"truncate": False}, mscale=2, **ramp)
    note = "The ramp would start before the first pair, so it starts there."
    yield scheme_trace("yarn_short", yarn, note, {"truncate": True}, **ramp | {"context": 64})
    note = "Two pairs are kept, the third is blended and the last is slowed by 8."
    yield scheme_trace("llama3", llama3, note, {}, factor=8, context=1024, fast=4, slow=1)
    note = "The two fastest pairs of a head of 8 turn."
    yield scheme_trace("proportional", proportional, note, {"width": 4, "head_width": 8}, factor=2)
    yield longrope_trace()
