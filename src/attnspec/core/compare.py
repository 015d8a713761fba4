"""Comparison of a subject's tensor with an expected one that carries its own bound."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.errors import Misshapen, Violation
from attnspec.core.trial import compared, current_trial, monitor, shown


@dataclass(frozen=True)
class Bounded:
    """A float64 value and the error allowed in each element. An infinite bound judges nothing."""

    value: Tensor
    bound: Tensor

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Bounded":
        return Bounded(rearrange(self.value), rearrange(self.bound.expand_as(self.value)))

    def only(self, where: Tensor) -> "Bounded":
        return Bounded(self.value, torch.where(where, self.bound, math.inf))

    def around(self, other_run: Tensor) -> "Bounded":
        """Where another right result lies, given one: each may err by the whole bound."""
        return Bounded(as_float64(other_run), 2 * self.bound)

    def ratios(self, actual: Tensor) -> Tensor:
        """Error over bound, for each element. Above 1 is wrong, and so is NaN where judged."""
        error = (as_float64(actual) - self.value).abs()
        judged = (error != 0) & (self.bound < math.inf)
        return torch.where(judged, (error / self.bound).nan_to_num_(nan=math.inf, posinf=math.inf), 0.0)

    def sharp(self) -> Tensor:
        """Where the bound could tell right from wrong."""
        return 2 * self.bound <= self.value.abs()

    def is_sharp(self) -> bool:
        return bool(self.sharp().any())

    def admits(self, actual: Tensor) -> bool:
        return actual.shape == self.value.shape and bool((self.ratios(actual) <= 1).all())


def as_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()  # in this order, because a device may lack float64


def assert_within(actual: Tensor | None, expected: Bounded, what: str = "output") -> float:
    """Raise a `Violation` that names the worst element, or return the worst ratio of error to bound."""
    if actual is None or actual.shape != expected.value.shape:
        found = "is missing" if actual is None else f"has shape {list(actual.shape)}"
        misshapen = Misshapen(f"{what} {found}; expected shape {list(expected.value.shape)}")
        monitor.get().mismatch(misshapen, actual, expected, what)
        raise misshapen
    if actual.numel() == 0:
        compared(False)
        return 0.0
    ratios = expected.ratios(actual)
    worst = float(ratios.max())
    if worst > 1:
        index = tuple(int(i) for i in torch.unravel_index(ratios.argmax(), ratios.shape))
        bound = expected.bound.expand_as(ratios)
        got, wanted, allowed = (float(x.detach()[index]) for x in (actual, expected.value, bound))
        digits = 6 if not abs(got - wanted) < 1e-4 * abs(wanted) else 17
        violation = Violation(
            f"{what}{list(index) if index else ''} is {got:.{digits}g}; "
            f"expected {wanted:.{digits}g} ± {allowed:.2g}",
            tensor=what,
            index=index,
            expected=shown(expected.value),
            actual=shown(actual),
            allowed=shown(bound),
        )
        monitor.get().mismatch(violation, actual, expected, what)
        raise violation
    if (running := current_trial.get()) is not None:
        running.worst_ratio = max(running.worst_ratio, worst)
        running.sharp = running.sharp or expected.is_sharp()
    return worst
