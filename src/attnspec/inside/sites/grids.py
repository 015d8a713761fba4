"""The ways in which a run of tokens may be laid out."""

from collections.abc import Iterator

import torch
from torch import Tensor

MOST_PREFIX = 8  # class and register tokens, which have no place


def grids(count: int) -> Iterator[tuple[int, Tensor]]:
    """Each number of leading tokens, with the (row, column) of the others. A line is a grid of one row."""
    for prefix in range(min(MOST_PREFIX, count - 3) + 1):
        steps = torch.arange(count - prefix)
        for width in (width for width in range(len(steps), 1, -1) if len(steps) % width == 0):
            yield prefix, torch.stack([steps // width, steps % width], -1)
