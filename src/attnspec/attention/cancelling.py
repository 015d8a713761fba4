"""A bound for long rows whose terms cancel, where the worst case says nothing; see `spec/accuracy.md`."""

import torch
from torch import Tensor

from attnspec.attention.bounds import Expected
from attnspec.core.compare import Bounded

FEWEST_KEYS = 256  # of a row, for their errors to average out
MARGIN = 2
FREQUENCIES = (1.0, 30.0, 1000.0, 30_000.0)  # of errors that follow the scores


def allowing_for_cancellation(expected: Expected) -> Bounded:
    """The worst case gives each weight's error the sign of its value, which rounding cannot know."""
    f, worst = expected.exact, expected.output
    says_nothing = ~worst.sharp().any(-1, keepdim=True)
    hopeless = says_nothing & (f.visible.sum(-1, keepdim=True) >= FEWEST_KEYS) & worst.bound.isfinite()
    if not hopeless.any():
        return worst
    errors, scores = expected.forward_weight_error, f.shifted.nan_to_num(neginf=0.0)
    # Equal scores round alike, and so may the keys of one tile, split or lane.
    patterns = [*(torch.cos(frequency * scores) for frequency in FREQUENCIES), *by_position(f.k.shape[2])]
    moved = torch.stack([((errors * signs) @ f.v).abs().amax(-1, keepdim=True) for signs in patterns])
    likely = MARGIN * moved.amax(0) + expected.floor(f.k.shape[2])
    return Bounded(worst.value, torch.where(hopeless, worst.bound.minimum(likely), worst.bound))


def by_position(keys: int) -> Tensor:
    """Signs that never change, and that change with every key, tile, eighth and half."""
    runs = torch.tensor([keys, 1, 64, max(keys // 8, 1), max(keys // 2, 1)])[:, None]
    return 1.0 - 2 * (torch.arange(keys) // runs % 2)
