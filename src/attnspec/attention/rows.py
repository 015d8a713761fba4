"""Checks chosen rows of a large result exactly, at a cost linear in its length."""

import math
import random

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Violation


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
