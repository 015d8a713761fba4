"""Checks chosen rows of a large result exactly, at a cost linear in its length."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import product

import torch
from torch import Tensor

from attnspec.attention.bounds import Expected
from attnspec.attention.cancelling import allowing_for_cancellation
from attnspec.attention.inputs import Inputs
from attnspec.attention.oracle import kv_head_of_each
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Violation

CHOSEN_ROWS = 48
SCORES_AT_ONCE = 2**21
FEWEST_AT_ONCE = 16  # rows: each block reads all the keys, so ever more blocks would cost quadratic time


def telling_rows(output: Tensor, count: int, seed: int) -> Tensor:
    """The ends, rows that are not finite, both sides of each power of two, and the rest at random."""
    rng, total = random.Random(seed), output.shape[2]
    ends = [0, 1, total - 3, total - 2, total - 1]
    broken = (~output.sum((0, 1, 3), dtype=torch.float32).isfinite()).nonzero().flatten().tolist()
    edges = [2**power + step for power in range(int(math.log2(total)), 3, -1) for step in (0, -1)]
    wanted = [*ends, *broken[:2], *broken[-2:], *edges, *rng.sample(range(total), min(count, total))]
    return torch.tensor(sorted([row for row in dict.fromkeys(wanted) if 0 <= row < total][:count]))


def assert_rows_within(actual: Tensor, expected: Bounded, rows: Tensor | None, what: str) -> float:
    """`expected` holds only `rows`, but a violation names its place in the whole of `actual`."""
    if rows is None:
        return assert_within(actual, expected, what)
    try:
        return assert_within(actual[:, :, rows], expected, what)
    except Violation as violation:
        sample, head, row, channel = violation.evidence["index"]
        raise violation.at((sample, head, int(rows[row]), channel)) from None


def assert_rows_right(
    output: Tensor, inputs: Inputs, conventions: Mapping[str, str], rows: Tensor
) -> tuple[float, bool]:
    """A few rows at a time. Returns the worst ratio of error to bound, and whether any bound was sharp."""
    __tracebackhide__ = True
    worst, sharp = 0.0, False
    for sample, head, part in heads_of(inputs, conventions):
        wide = part.but(k=part.k.double(), v=part.v.double())  # once, for all the blocks
        for block in torch.split(rows, max(FEWEST_AT_ONCE, SCORES_AT_ONCE // inputs.k.shape[2])):
            expected = allowing_for_cancellation(Expected(wide, conventions, rows=block))
            try:
                worst = max(worst, assert_within(output[sample, head, block][None, None], expected))
            except Violation as violation:
                _, _, row, channel = violation.evidence["index"]
                raise violation.at((sample, head, int(block[row]), channel)) from None
            sharp = sharp or expected.is_sharp()
    return worst, sharp


def heads_of(inputs: Inputs, conventions: Mapping[str, str]) -> Iterator[tuple[int, int, Inputs]]:
    """One head at a time, so that memory does not grow with their number."""
    batch, heads, _, _ = inputs.scores_shape
    kv_head = kv_head_of_each(heads, inputs.k.shape[1], conventions).tolist()

    def one(x: Tensor, sample: int, head: int) -> Tensor:
        return x[sample % x.shape[0], head % x.shape[1]][None, None]

    for b, h in product(range(batch), range(heads)):
        tensors = {"q": h, "k": kv_head[h], "v": kv_head[h], "mask": h, "bias": h}
        part = {name: one(x, b, i) for name, i in tensors.items() if (x := getattr(inputs, name)) is not None}
        for name, index in {"key_lengths": b, "sinks": h}.items():
            if (x := getattr(inputs, name)) is not None:
                part[name] = x[index, None]
        yield b, h, inputs.but(**part)
