"""Tells whether chance or an earlier call decides the result of a case."""

from typing import Any

import torch
from torch import Tensor

from attnspec.diagnose.diagnoser import ample_sizes
from attnspec.diagnose.faults import randomness
from attnspec.infer.attempt import fails
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend

# What an earlier call may leave behind: its values alone, or one of its options.
LINGERING: list[dict[str, Any]] = [
    {},
    {"scale": 0.37},
    {"causal": True},
    {"window": (0, 0)},
    {"mask": "random"},
]


def unsteadiness(attend: Attend, case: AttentionCase) -> str | None:
    def output(seed: int) -> Tensor:
        torch.manual_seed(seed)
        return attend(case.inputs()).output

    if case.dropout:
        stays_on = not case.training and randomness(output)
        return "Dropout stays on outside training." if stays_on else None

    def fails_after(earlier: AttentionCase) -> bool | None:
        another_shape = attend.adapt(case.but(keys=case.keys + 1))
        for call in filter(attend.takes, (another_shape, earlier)):
            fails(attend.exercise, call)
        return fails(attend.assert_agrees, case)

    # A law about state may have failed on the plain call that follows its case.
    if fails_after(case) is False:
        case = attend.adapt(case.but(**ample_sizes(attend, case), scale=None, window=None))
    if fails_after(case) is not False:
        return None
    all_off = {"scale": None, "window": None, "mask": None, "bias": None, "causal": False}
    for change in (*LINGERING, all_off):
        earlier = case.but(seed=case.seed + 1, **change)
        if fails_after(earlier) and not fails_after(case) and fails_after(earlier):
            return "Its result depends on an earlier call of the same shape."
    return None
