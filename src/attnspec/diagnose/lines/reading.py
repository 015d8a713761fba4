"""A tape beside the stages of its case: which operations are right, and which is the first that is not."""

import math
from itertools import groupby

import torch

from attnspec.core.compare import as_float64
from attnspec.diagnose.lines.stages import Match
from attnspec.diagnose.lines.taping import Taping
from attnspec.inside.recorder import is_unchanged
from attnspec.inside.tape import MOVES, Step, Tape, Value, upstream

ROUNDINGS = 16  # by which a right intermediate may be off, relative to the largest of its numbers
LOOSEST = 2**-6  # two roundings of bfloat16; with more slack, nearly anything would match
PICKS = {"amax", "max", "amin", "min", "maximum"}


def is_finite(value: Value) -> bool:
    return bool(value.tensor.isfinite().all())


def carries_tokens(step: Step) -> bool:
    return any(value.live and value.tensor.is_floating_point() for value in step.results)


def numbers_given(step: Step) -> list[float]:
    given = (*step.args, *step.kwargs.values())
    scalars = [float(value.tensor) for value in step.inputs if value.tensor.ndim == 0 and not value.live]
    return [*(one for one in given if isinstance(one, int | float)), *scalars]


def breaks_down(step: Step) -> bool:
    """It gives a NaN, or an infinity that it was not given."""
    given_finite = all(map(is_finite, step.inputs)) and all(map(math.isfinite, numbers_given(step)))
    return any(one.tensor.isnan().any() or (given_finite and not is_finite(one)) for one in step.results)


class Reading:
    def __init__(self, taping: Taping, tape: Tape) -> None:
        self.taping, self.steps, self.stages = taping, tape.steps, taping.stages
        self.returned = tape.calls[0].returned
        self.used = upstream(self.returned)
        self.epsilon = torch.finfo(taping.case.torch_dtype).eps
        # A subject may well compute float64 in float32.
        self.tolerance = min(ROUNDINGS * max(self.epsilon, torch.finfo(torch.float32).eps), LOOSEST)
        self.matches: dict[Step | None, Match] = {}
        for step in filter(carries_tokens, self.steps):
            match = self.stages.match(step.results[0].tensor, self.tolerance)
            is_due = match == "whole" or step.name in MOVES or self.works_on_a_part(step)
            self.matches[step] = match if is_due else None
        others = (step for step in self.used if step not in self.matches)
        self.patterns = {step: self.stages.has_pattern(step.results[0].tensor) for step in others}
        self.cleared = self.leading_to_right_values()

    def works_on_a_part(self, step: Step) -> bool:
        return any(self.matches.get(value.step) == "part" for value in step.inputs)

    def proves(self, step: Step) -> bool:
        """A move keeps its numbers even when it is wrong, and a maximum ignores most of them."""
        return bool(self.matches.get(step)) and step.name not in MOVES | PICKS

    def leading_to_right_values(self) -> set[Step]:
        right = (step for step in self.used if self.proves(step) or self.patterns.get(step))
        cleared = set(upstream(value for step in right for value in step.results))
        for _, group in groupby(self.steps, lambda step: step.origin):  # one call into torch is one operation
            steps = list(group)
            if any(step in cleared and self.proves(step) for step in steps):
                cleared.update(step for step in steps if self.matches.get(step))
        return cleared

    @property
    def is_beyond_rounding(self) -> bool:
        actual, expected = self.taping.actual, self.taping.expected
        if actual is None or expected is None or actual.shape != expected.shape:
            return True
        return bool((as_float64(actual) - expected).abs().max() > 4 * self.tolerance * expected.abs().max())

    def first_wrong(self) -> Step | None:
        unproven = (step for step in self.used if step in self.matches and step not in self.cleared)
        # A step without a line is one of autograd's own.
        return next((step for step in unproven if step.lines and not self.matches[step]), None)

    def first_overwriting(self) -> Step | None:
        """The one that computes what an argument holds after the call."""
        computing = (step for step in self.steps if step.results and step.name not in MOVES)
        after = self.taping.overwritten
        return next(
            (s for s in computing if any(is_unchanged(s.results[0].tensor, one) for one in after)), None
        )

    def follows_a_part(self, step: Step) -> bool:
        return any(self.matches.get(other) == "part" for other in upstream(step.inputs))

    def first_breakdown(self) -> Step | None:
        broken = upstream(value for value in self.returned if not is_finite(value))
        return next((step for step in broken if carries_tokens(step) and breaks_down(step)), None)

    def first_coarse(self) -> Step | None:
        """The first whose result has fewer digits than the inputs."""
        for step in filter(carries_tokens, self.used):
            if torch.finfo(step.results[0].tensor.dtype).eps > self.epsilon:
                return step
        return None

    def is_premature(self, step: Step) -> bool:
        """It does the right thing to a value that still lacks something."""
        same_call = (other for other in self.used if other.origin == step.origin and other in self.matches)
        results = (other.results[0].tensor for other in same_call if not self.matches[other])
        return any(self.stages.is_premature(result, self.tolerance) for result in results)

    def has_a_wrong_factor(self, step: Step) -> bool:
        factors = numbers_given(step) if step.name in ("mul", "div") else []
        return any(not self.stages.has_factor(factor, self.tolerance) for factor in factors)
