"""What it takes for a named fault to count as the cause."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnspec.core.compare import Bounded
from attnspec.core.errors import Discard, Rejected, Undecided

FEWEST_WITNESSES = 3  # fresh calls, each of which the fault must reproduce
# An explanation has no bound of its own, so beyond the oracle's it may miss this share of what it explains.
UNEXPLAINED = 0.01


class Symptom(str):
    """Words that describe a failure without naming its cause, so two faults may share them."""


def reproduces(other: Tensor | None, actual: Tensor, right: Bounded) -> bool:
    """Whether `actual` is `other`, which is not the right answer."""
    if other is None or other.shape != actual.shape or right.admits(other):
        return False
    gap = (other - right.value).abs().where(right.bound.isfinite(), 0).amax()
    return bool(gap < torch.inf) and Bounded(other, right.bound + UNEXPLAINED * gap).admits(actual)


def fails(check: Callable[..., object], *arguments: object) -> bool | None:
    """None if the check could not judge."""
    try:
        check(*arguments)
    except AssertionError:
        return True
    except (Discard, Rejected, Undecided):
        return None
    return False


def randomness(run: Callable[[int], Tensor]) -> str | None:
    """`run` calls the subject outside training, once torch's generator has the given seed."""
    first, other, again = (run(seed).nan_to_num() for seed in (0, 1, 0))
    if first.equal(again) and not first.equal(other):
        return "It stays random outside training, as dropout that is never turned off does."
    return None
