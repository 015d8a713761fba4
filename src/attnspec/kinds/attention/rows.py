"""Checks chosen rows of a large result exactly, at a cost linear in its length."""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Violation
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.hull import assert_inside_hull
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.likely import Tests, probes_of
from attnspec.kinds.attention.oracle import kv_head_of_each

CHOSEN_ROWS = 48
TILE = 64  # rows that a kernel commonly computes together
FEWEST_SPREAD, MOST_SPREAD_SCORES = 32, 2**24  # rows of each head, and what the call pays for more of them
SCORES_AT_ONCE = 2**18
FEWEST_AT_ONCE = 16  # rows: each block reads all the keys, so ever more blocks would cost quadratic time


def telling_rows(output: Tensor, count: int, seed: int) -> Tensor:
    """The ends, rows that are not finite, both sides of each power of two, and the rest at random."""
    rng, total = random.Random(seed), output.shape[2]
    ends = [0, 1, total - 3, total - 2, total - 1]
    broken = (~output.sum((0, 1, 3), dtype=torch.float32).isfinite()).nonzero().flatten().tolist()
    edges = [2**power + step for power in range(int(math.log2(total)), 3, -1) for step in (0, -1)]
    wanted = [*ends, *broken[:2], *broken[-2:], *edges, *rng.sample(range(total), min(count, total))]
    return torch.tensor(sorted([row for row in dict.fromkeys(wanted) if 0 <= row < total][:count]))


def spread_rows(output: Tensor, keys: int) -> Tensor:
    """(B, H, L), True at evenly spaced rows that shift from head to head, and at each head's extremes."""
    batch, heads, queries, _ = output.shape
    count = batch * heads
    affordable = max(FEWEST_SPREAD, MOST_SPREAD_SCORES // (count * keys))
    step = max(TILE, math.ceil(queries / affordable))
    shifts = torch.arange(count).view(batch, heads, 1) * step // min(count, step) % step
    chosen = torch.arange(queries) % step == shifts
    # Rows that were never written, or never normalised, tend to be the smallest or the largest.
    sizes = torch.linalg.vector_norm(output, math.inf, dim=-1).nan_to_num(nan=0.0)
    return chosen.scatter_(-1, torch.stack([sizes.argmin(-1), sizes.argmax(-1)], -1), True)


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
    """`rows` lists those of every head, or marks them in (B, H, L). All others must be inside the hull.

    Returns the worst ratio of error to bound, and whether any bound was sharp.
    """
    __tracebackhide__ = True
    if rows.dtype != torch.bool:
        rows = torch.zeros(output.shape[:3], dtype=torch.bool).index_fill_(2, rows, True)
    tests = Tests(int(rows.sum()), output.shape[3])
    at_once = max(FEWEST_AT_ONCE, SCORES_AT_ONCE // inputs.k.shape[2])
    worst, sharp = 0.0, False
    for sample, head, part in heads_of(inputs, conventions):
        actual = output[sample, head].detach().cpu()
        wide = part.but(k=part.k.double(), v=part.v.double())  # once, for all the blocks
        probes = probes_of(wide.k[0, 0])
        for block in torch.split(rows[sample, head].nonzero().flatten(), at_once):
            expected = Expected(wide, conventions, rows=block)
            with placed(sample, head, block):
                worst = max(worst, assert_within(actual[block][None, None], expected.output))
                tests.assert_rows(actual[block], expected, probes)
            sharp = sharp or expected.output.is_sharp()
        with placed(sample, head, torch.arange(len(actual))):
            assert_inside_hull(actual, wide, conventions)
        tests.assert_pooled(tests.head, f"output[{sample}, {head}]")
    tests.assert_pooled(tests.call, "the output")
    return max(worst, tests.worst), sharp or tests.sharp


@contextmanager
def placed(sample: int, head: int, rows: Tensor) -> Iterator[None]:
    """A violation in these rows of one head gets its index in the whole output."""
    __tracebackhide__ = True
    try:
        yield
    except Violation as violation:
        _, _, row, channel = violation.evidence["index"]
        raise violation.at((sample, head, int(rows[row]), channel)) from None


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
