"""Measures which keys each query sees, and what is added to their scores."""

import math
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from attnspec.infer.vocabulary import has_word
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import tensors_added
from attnspec.inside.sites.vectors import count_of, distinct

MASKING = -5e3  # halfway to the mildest usual stand-in for -inf


@dataclass(frozen=True)
class Sight:
    """Between the tokens of one sequence, in any head or sample."""

    seen: Tensor  # (tokens, tokens)

    @property
    def distances(self) -> Tensor:
        steps = torch.arange(len(self.seen))
        return steps[:, None] - steps

    @property
    def reach(self) -> tuple[int, int]:
        """How far back and ahead."""
        distances = self.distances[self.seen]
        return (int(distances.max()), -int(distances.min())) if len(distances) else (0, 0)

    @property
    def is_a_band(self) -> bool:
        back, ahead = self.reach
        return self.seen.equal((self.distances <= back) & (self.distances >= -ahead))

    @property
    def chunk(self) -> int | None:
        """The length of the runs of tokens, if each sees only its own run."""
        size, steps = self.reach[0] + 1, torch.arange(len(self.seen))
        together = steps[:, None] // size == steps // size
        fits = self.seen.equal(together) or self.seen.equal(together & (self.distances >= 0))
        return size if fits else None


def sight_of(site: Site) -> Sight | None:
    """None if its keys are another sequence's, or come in pieces."""
    columns, rows, weighing = distinct(site.own_key), site.own_key >= 0, site.weighing
    others = (one for one in site.siblings if one.pair.mix.step is not site.pair.mix.step)
    if len(columns) < 2 or any(one.q.projections == site.q.projections for one in others):
        return None
    visible = (weighing.made & (weighing.at_rest > 0))[rows][:, columns]
    seen = torch.zeros(len(columns), len(columns))
    return Sight(seen.index_add(0, torch.searchsorted(columns, site.own_key[rows]), visible.float()) > 0)


class Sort(StrEnum):
    """Of a bias."""

    LIVE = "computed from the tokens"
    RELATIVE = "learnt, by offset"
    LEARNT = "learnt"
    FIXED = "fixed"


def bias_of(site: Site) -> Tensor | None:
    """(N, M, S), against each query's own key. NaN where hidden, and None if there is none."""
    weighing, own = site.weighing, site.own_key[..., None]
    if not (own >= 0).any() or weighing.mixes_heads:
        return None
    logits = weighing.raw_bias.where(weighing.raw_bias > MASKING, math.nan)
    bias = (logits - logits.gather(-1, own.clamp(min=0))).where(own >= 0, math.nan)
    shows = (bias.abs() > weighing.rounding(0)) & (weighing.visible | (bias > 0))
    return bias if shows.any() else None


def sort_of_bias(site: Site) -> Sort:
    values = [value for value in tensors_added(site.pair.between) if value.tensor.is_floating_point()]
    if any(value.live for value in values):
        return Sort.LIVE
    learnt = {name for value in values for name in value.learnt if "sink" not in name}
    if any(has_word(name, "relative_word") for name in learnt):
        return Sort.RELATIVE
    return Sort.LEARNT if learnt else Sort.FIXED


def slopes_of(site: Site, bias: Tensor) -> Tensor | None:
    """For each head, how much a fixed bias falls with each step of distance, if it does so evenly."""
    distances = (site.own_key[..., None] - torch.arange(bias.shape[-1])).abs()
    heads, ratios = site.of_rows(site.q.heads), (-bias / distances).where(distances > 0, math.nan)
    if sort_of_bias(site) is not Sort.FIXED or (heads < 0).any():
        return None
    slopes = torch.stack([ratios[heads == head].nanmedian() for head in range(count_of(heads))])
    error = (bias + slopes[heads][..., None] * distances).nan_to_num().abs().max()
    # Each of two entries is a rounded product, and may be shifted by the slope times the length.
    largest = slopes.nan_to_num().abs().max() * bias.shape[-1]
    return slopes if error <= site.weighing.rounding(0) + 8 * site.occasion.table_roundoff * largest else None
