"""The slope of a function by finite differences, against which its gradients are judged."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnspec.core.compare import Bounded

# Relative to each weight's size. The first is near the cube root of float32's roundoff, where a central
# difference errs least; the second shows how far the slope bends within it.
STEPS = (2**-8, 2**-10)
NOT_THE_SLOPE = (
    "The gradients are not those of the forward pass, as when a tensor is detached or a backward function "
    "is wrong."
)


def slope_of(value_at: Callable[[float], Tensor], noise: Tensor) -> Bounded:
    """`noise` is how far rounding may move one value."""
    here = value_at(0)
    one_sided = torch.stack([(value_at(h) - here) / h for step in STEPS for h in (step, -step)])
    return Bounded(one_sided[:2].mean(), 2 * (one_sided.max() - one_sided.min()) + noise / STEPS[0])
