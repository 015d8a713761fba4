"""Reads which weights survived dropout, and tests that they look like independent coin flips."""

import math
from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor

from attnspec.core.errors import Violation
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend

# For each test. Even a deep audit makes fewer than a million, so it errs less than once in 1e9.
FALSE_ALARM_RATE = 1e-15
RATE_RESOLUTION = 1 / 256  # kernels compare eight random bits with a rounded threshold
RUN = 8  # neighbouring keys read together


def kept_weights(attend: Attend, case: AttentionCase) -> tuple[Tensor, Tensor]:
    """Which weights one call kept, and which of them were visible: (B, H, L, keys read).

    With more keys than channels, it reads runs of keys at even distances, so that it spans several tiles.
    """
    channel = torch.arange(min(case.channels, case.keys))
    spacing = max(RUN, case.keys // math.ceil(len(channel) / RUN))
    read = channel if len(channel) == case.keys else (channel // RUN * spacing + channel % RUN)
    inputs = case.but(scores="zero").inputs()
    v = torch.zeros_like(inputs.v)
    v[:, :, read, channel] = 1
    inputs = inputs.but(v=v)
    return attend(inputs).output[..., channel] != 0, attend.expect(inputs).exact.visible[..., read]


def assert_rate(events: Tensor, expected: float, slack: float, what: str) -> None:
    """Hoeffding's inequality bounds how far the share of independent events can stray."""
    if events.numel():
        allowed = slack + math.sqrt(math.log(2 / FALSE_ALARM_RATE) / (2 * events.numel()))
        if abs((seen := events.double().mean()) - expected) > allowed:
            raise Violation(
                f"{what} is {float(seen):.3f} over {events.numel():,} weights; "
                f"expected {expected:.3f} ± {allowed:.3f}"
            )


def disjoint_pairs(kept: Tensor, axes: dict[int, str]) -> Iterator[tuple[str, Tensor]]:
    """For many shifts, whether each weight shares the fate of its shifted partner. No weight counts twice."""

    def halves(x: Tensor, axis: int, lag: int) -> tuple[Tensor, Tensor]:
        blocks = x.shape[axis] // (2 * lag)
        x = torch.unflatten(x.narrow(axis, 0, blocks * 2 * lag), axis, (blocks, 2, lag))
        first, second = (half.flatten(axis, axis + 1) for half in x.unbind(axis + 1))
        return first, second

    for axis, name in axes.items():
        for lag in (2**power for power in range(kept.shape[axis].bit_length() - 1)):
            yield f"{name} {lag} apart", torch.eq(*halves(kept, axis, lag))
    # A counter such as row + column repeats along diagonals.
    for axis, other in combinations(axes, 2):
        if min(kept.shape[axis], kept.shape[other]) > 1:
            first, second = halves(kept, axis, 1)
            count = kept.shape[other] - 1
            for start in (0, 1):
                same = first.narrow(other, start, count) == second.narrow(other, 1 - start, count)
                yield f"diagonal neighbours across {axes[axis]} and {axes[other]}", same
