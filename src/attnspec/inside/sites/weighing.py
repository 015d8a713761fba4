"""Measures what a site makes of its scores, by giving it others and reading the weights."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attnspec.inside.replay import NOWHERE, SOFTMAXES, Mode, Origins
from attnspec.inside.sites.finding import Pair
from attnspec.inside.sites.products import product_at
from attnspec.inside.sites.vectors import varies
from attnspec.inside.tape import Step, Value, upstream

FAINTEST = 1e-30  # a weight below this is hidden, and one above it keeps its digits in float32
QUIET, LOUD = 0.5, 30.0  # logits. Twice the loud one lies between two weights, which FAINTEST has room for
STRIDE, MOST_ROUNDS = 64, 6  # of the search for scores that give quiet logits


@dataclass(frozen=True)
class Curve:
    """logit = cap · tanh(slope · score / cap)"""

    slope: Tensor  # (N, M, 1), for each row of weights
    cap: float | None
    error: float  # of the slope, relative

    def __call__(self, scores: Tensor) -> Tensor:
        return self.cap * (self.slope * scores / self.cap).tanh() if self.cap else self.slope * scores


def blends_weights(step: Step) -> bool:
    """Whether it adds up the results of softmaxes, as differential attention does."""

    def is_a_softmax(value: Value) -> bool:
        return any(one.name in SOFTMAXES for one in upstream([value], lambda one: not product_at(one)))

    return len(step.inputs) == 2 and all(map(is_a_softmax, step.inputs))


class Weighing:
    """Its tensors are (N, M, S), as the weights meet the values: a row for each query."""

    def __init__(self, pair: Pair) -> None:
        self.stretch, self.mix, self.scores = pair.between, pair.mix, pair.scores
        self.stretch.skipped = set(filter(blends_weights, self.stretch.having({"add", "sub"})))
        mixers = self.stretch.having({"mm", "bmm", "addmm", "convolution"})
        self.mixes_heads = bool(self.stretch.skipped or mixers)
        self.mode = Mode.PLAIN if self.mixes_heads else Mode.AS_IS
        origins = self.traced()
        if self.has_keys_on_its_left(origins.label):
            self.scores = pair.scores.flipped()
            origins = self.traced()
        _, rows, columns = self.scores.result.tensor.shape
        self.several, self.place = origins.several, origins.label  # of the score behind each weight
        self.made = self.place >= 0
        self.query = (self.place // columns).where(self.made, NOWHERE)  # among all the query vectors
        self.key = (self.place // (rows * columns) * columns + self.place % columns).where(self.made, NOWHERE)
        self.layout = self.scores.result.places()

    def traced(self) -> Origins:
        result, weights = self.scores.result, self.mix.left
        origins = self.stretch.trace({result.value: result.places()}, Mode.APART | self.mode)
        return origins[weights.value].map(weights.arrange)

    def has_keys_on_its_left(self, place: Tensor) -> bool:
        """Whether a row of weights runs down a column of scores."""
        columns = self.scores.result.tensor.shape[-1]
        row, column = (one.where(place >= 0, NOWHERE) for one in (place // columns, place % columns))
        return bool(varies(row, -1).sum() > varies(column, -1).sum())

    def weights(self, scores: Tensor, mode: Mode | None = None) -> Tensor:
        """Scores that make no weight get a value of their own, which must then change nothing."""
        flat = torch.zeros(self.layout.numel(), dtype=torch.float64)
        if scores.any():
            flat += float(scores.abs().max())
        flat[self.place[self.made]] = scores[self.made].double()
        found = self.stretch.run(
            {self.scores.result.value: flat[self.layout]}, self.mode if mode is None else mode
        )
        return self.mix.left.arrange(found[self.mix.left.value]).cpu().double()

    @property
    def recorded_scores(self) -> Tensor:
        return self.scores.result.tensor.cpu().double().flatten()[self.place].where(self.made, 0)

    @cached_property
    def recorded(self) -> Tensor:
        return self.weights(self.recorded_scores) if self.mixes_heads else self.mix.left.tensor.cpu().double()

    @cached_property
    def at_rest(self) -> Tensor:
        """With every score 0, the weights show the mask and the bias alone."""
        return self.weights(torch.zeros(self.made.shape))

    @cached_property
    def raw_bias(self) -> Tensor:
        """The logits at rest, even those that are too low to leave a weight."""
        if self.stretch.having(SOFTMAXES):
            return self.weights(torch.zeros(self.made.shape), Mode.APART).where(self.made, math.nan)
        return self.at_rest.log().where(self.visible, math.nan)

    @cached_property
    def visible(self) -> Tensor:
        return self.made & (self.at_rest > FAINTEST)

    @cached_property
    def anchor(self) -> Tensor:
        """(N, M, 1): the heaviest key of each row, whose score stays 0 while the others move."""
        return self.at_rest.where(self.visible, 0).argmax(-1, keepdim=True)

    @cached_property
    def signs(self) -> Tensor:
        drawn = torch.randn(self.made.shape, generator=torch.Generator().manual_seed(0)).sign().double()
        return (drawn * self.made).scatter(-1, self.anchor, 0)

    def rounding(self, logit: float) -> float:
        """How far the logarithm of a ratio of two weights may err; see `spec/sites.md`."""
        steps = sum(step.pointwise for step in self.stretch.steps) + 2
        return 4 * steps * (self.stretch.roundoff * (1 + logit) + 2.0**-24 * (64 + self.made.shape[-1]))

    def logits(self, size: Tensor | float, mode: Mode | None = None) -> Tensor:
        """What a score of this size adds to its logit, or NaN where that cannot be read."""
        rest = self.at_rest if mode is None else self.weights(torch.zeros(self.made.shape), mode)
        moved = self.weights(self.signs * size, mode)
        change = (moved / rest).log()
        faintest = FAINTEST if self.stretch.roundoff < 2**-12 else float(torch.finfo(torch.float16).tiny)
        is_read = (
            self.visible & (self.signs != 0) & (moved > faintest) & (moved.gather(-1, self.anchor) > faintest)
        )
        return ((change - change.gather(-1, self.anchor)) * self.signs).where(is_read, math.nan)

    def slopes(self, mode: Mode | None = None) -> Tensor | None:
        """(N, M, 1), at quiet logits. A row with one key gets the median of the others."""
        size = QUIET
        for _ in range(MOST_ROUNDS):
            logits = self.logits(size, mode)
            reached = float(logits.abs().nanmedian())
            if QUIET / 2 < reached < 2 * QUIET:
                slopes = self.logits(size := size * QUIET / reached, mode).nanmean(-1, keepdim=True) / size
                return slopes.where(slopes.isfinite(), slopes.nanmedian())
            # With no weight to read, the softmax was saturated.
            size *= 1 / STRIDE if math.isnan(reached) else QUIET / max(reached, QUIET / STRIDE)
        return None

    @cached_property
    def curve(self) -> Curve | None:
        """The one that fits best, or None if no score moves a weight."""
        if (slope := self.slopes()) is None:
            return None
        loud, error = self.logits(LOUD / slope), self.rounding(QUIET) / QUIET
        if not (reached := float(loud.nanmedian())) < LOUD * (1 - error) - self.rounding(LOUD):
            finer = (loud.nanmean(-1, keepdim=True) / LOUD * slope).nan_to_num(0)
            is_read = loud.isfinite().any(-1, keepdim=True)
            finer = finer.where(is_read, finer[is_read].median()) if is_read.any() else slope
            return Curve(finer, None, self.rounding(LOUD) / LOUD if is_read.any() else error)
        # Far out, a capped logit is the cap. The quiet ones were bent a little, which that undoes.
        cap = float(self.logits(2**12 * LOUD / slope).nanmedian())
        cap = cap if cap >= reached else self.cap_that_gives(reached)
        return Curve(slope * cap * math.atanh(min(QUIET / cap, 0.99)) / QUIET, cap, error)

    @staticmethod
    def cap_that_gives(reached: float) -> float:
        """For a cap too high to be read directly. Each round of this iteration comes nearer."""
        cap = max(reached, QUIET)
        for _ in range(2000):
            cap = reached / math.tanh(LOUD / cap)
        return cap

    def expected(self, scores: Tensor, curve: Curve) -> Tensor:
        """The softmax. What the weights at rest leave of 1 is a sink's share, and stays in the sum."""
        logits = self.at_rest.log() + curve(scores).where(self.made, 0)
        spare = (1 - self.at_rest.sum(-1, keepdim=True)).where(self.has_sink, 0)
        return torch.cat([logits, spare.log()], -1).softmax(-1)[..., :-1]

    @property
    def has_sink(self) -> Tensor:
        return self.at_rest.sum(-1, keepdim=True) < 1 - self.rounding(0)
