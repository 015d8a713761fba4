"""What a right computation may hold on its way to the answer, and whether a recorded tensor is among that."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from attnspec.core.compare import as_float64

HIDDEN = -5e3  # a score below this stands for -inf; the mildest usual filling is -1e4
FEWEST_IN_A_PART = 3  # distinct numbers; fewer are found in a stage by chance
Match = Literal["whole", "part"] | None


class Numbers:
    """The distinct numbers of a tensor, which neither its layout nor its repeats change."""

    def __init__(self, tensor: Tensor) -> None:
        flat = as_float64(tensor).flatten()
        self.size, self.sorted = len(flat), torch.unique(flat[flat > HIDDEN])
        self.least, self.most = map(float, self.sorted[[0, -1]] if len(self.sorted) else (0, 0))
        self.magnitude = max(-self.least, self.most)

    @property
    def is_telling(self) -> bool:
        """Zeros and ones come about in many ways."""
        return bool(((self.sorted != 0) & ((self.sorted - 1).abs() > 1e-3)).any())

    def lie_among(self, other: "Numbers", slack: float) -> bool:
        if self.least < other.least - slack or self.most > other.most + slack:
            return False
        # Something lies within the slack of a number if the two ends of that range fall apart.
        below = torch.searchsorted(other.sorted, self.sorted - slack)
        return bool((below < torch.searchsorted(other.sorted, self.sorted + slack, right=True)).all())

    def match(self, stage: "Numbers", tolerance: float) -> Match:
        slack = tolerance * stage.magnitude
        if not self.lie_among(stage, slack):
            return None
        if stage.lie_among(self, slack):
            return "whole"
        return "part" if self.size < stage.size and len(self.sorted) >= FEWEST_IN_A_PART else None


def pieces(pattern: Tensor, axes: int) -> set[bytes]:
    """Its distinct rows, or with two axes its distinct matrices."""
    return {piece.tobytes() for piece in pattern.reshape(-1, math.prod(pattern.shape[-axes:])).numpy()}


@dataclass(frozen=True)
class Stages:
    inputs: list[Tensor]  # those whose way to the result is followed
    values: list[Tensor]  # in any order, and for every usual order of the steps
    patterns: list[Tensor]  # bool matrices, such as masks and labels
    factors: list[float]  # by which it may multiply or divide
    premature: list[Tensor]  # what a right step gives when an earlier one is left out

    @cached_property
    def numbers(self) -> list[Numbers]:
        return [Numbers(stage) for stage in (*self.inputs, *self.values)]

    def is_an_input(self, tensor: Tensor) -> bool:
        numbers = Numbers(tensor)
        return any(numbers.match(given, 0.0) for given in self.numbers[: len(self.inputs)])

    def match(self, tensor: Tensor, tolerance: float) -> Match:
        if not tensor.is_floating_point() or not (numbers := Numbers(tensor)).is_telling:
            return None
        found = {numbers.match(stage, tolerance) for stage in self.numbers}
        return "whole" if "whole" in found else "part" if "part" in found else None

    def is_premature(self, tensor: Tensor, tolerance: float) -> bool:
        numbers = Numbers(tensor)
        return numbers.is_telling and any(numbers.match(Numbers(one), tolerance) for one in self.premature)

    def has_factor(self, number: float, tolerance: float) -> bool:
        allowed = [*self.factors, *(1 / factor for factor in self.factors if factor)]
        return any(math.isclose(number, factor, rel_tol=tolerance) for factor in allowed)

    def has_pattern(self, tensor: Tensor) -> bool | None:
        """None if that cannot be told, as of anything but two numbers in rows of the patterns' length."""
        alike = [pattern for pattern in self.patterns if pattern.shape[-1:] == tensor.shape[-1:]]
        if not alike or len(numbers := torch.unique(as_float64(tensor))) != 2:
            return None
        if not all(number in (-1, 0, 1) or number < HIDDEN for number in numbers.tolist()):
            return False
        high = as_float64(tensor) == numbers[1]
        pairs = [(pattern, reading) for pattern in alike for reading in (high, ~high)]
        if alike[0].shape[-2:] == tensor.shape[-2:]:
            return any(pieces(pattern, 2) == pieces(reading, 2) for pattern, reading in pairs)
        # Right rows may still be in the wrong order.
        return None if any(pieces(reading, 1) <= pieces(pattern, 1) for pattern, reading in pairs) else False
