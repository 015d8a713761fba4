"""Measures how positions turn a site's vectors, by projecting every token to the same one."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attnspec.inside.sites.vectors import Vectors

DRAWS = 3  # with fewer, the two channels of a pair may both be too small to show its angle
FAINT = 64  # allowances, below which a channel's partner cannot be told from the others that barely move
ANGLE_ROUNDINGS = 24  # 4 + ln(base), for a base up to 1e8


def equal_tokens(vectors: Vectors) -> Tensor:
    """(draws, N, vectors, width)"""
    return torch.stack([vectors.of_equal_tokens(seed) for seed in range(DRAWS)])


@dataclass(frozen=True)
class Turn:
    """Keys or values, (draws, N, tokens, width), that differ by their positions alone."""

    vectors: Tensor
    tokens: Tensor  # (N, tokens)
    roundoff: float
    table_roundoff: float

    @property
    def allowed(self) -> float:
        """Of a channel: a table's entry, two products and their sum, on each of the two that are compared."""
        return 8 * self.roundoff * float(self.vectors.abs().nan_to_num(0, 0, 0).max())

    @cached_property
    def moving(self) -> Tensor:
        """The channels that change with the position."""
        change = (self.vectors - self.vectors[:, :, :1]).abs().nan_to_num(math.inf)
        return (change.amax((0, 1, 2)) > self.allowed).nonzero()[:, 0]

    @cached_property
    def pairs(self) -> Tensor:
        """(pairs, 2): each moving channel, with the one beside which it best keeps its length."""
        squares = self.vectors.square()
        change = (squares - squares[:, :, :1]).flatten(0, 2).nan_to_num(1e30, 1e30, 1e30)
        norms = change.square().sum(0)
        misfits = (norms[:, None] + norms + 2 * change.T @ change).fill_diagonal_(math.inf)
        partners = misfits[self.moving].argmin(1)
        # Any pair that barely turns fits any other, so each channel is taken once, the clearest first.
        order = norms[self.moving].argsort(descending=True).tolist()
        pairs: list[list[int]] = []
        for first, second in torch.stack([self.moving, partners], 1)[order].tolist():
            if all(first not in pair and second not in pair for pair in pairs):
                pairs.append(sorted((first, second)))
        return torch.tensor(sorted(pairs), dtype=torch.long).view(-1, 2)

    @cached_property
    def is_a_rotation(self) -> bool:
        turned = self.as_complex(self.vectors)
        wrong = (turned - self.ratios * turned[:, :, :1]).abs().nan_to_num(math.inf)
        unpaired = [channel for channel in self.moving.tolist() if channel not in self.pairs]
        drift = (self.vectors - self.vectors[:, :, :1])[..., unpaired].abs().nan_to_num(math.inf)
        return not ((wrong > 2 * self.allowed).any() or (drift > FAINT * self.allowed).any())

    def as_complex(self, vectors: Tensor) -> Tensor:
        return torch.complex(vectors[..., self.pairs[:, 0]], vectors[..., self.pairs[:, 1]])

    @cached_property
    def ratios(self) -> Tensor:
        """(N, tokens, pairs): the turn from the first token to each, as a complex number of length 1."""
        turned = self.as_complex(self.vectors)
        return (turned * turned[:, :, :1].conj()).sum(0).sgn()

    @cached_property
    def angle_error(self) -> Tensor:
        """(N, 1, pairs)"""
        return self.allowed / self.as_complex(self.vectors)[:, :, :1].abs().amax(0)

    def allowance(self, angles: Tensor) -> Tensor:
        """An angle is a rounded product of a position and a power, and may be measured on the first head."""
        relative = ANGLE_ROUNDINGS * 2.0**-24 + self.table_roundoff
        return self.angle_error + self.angle_error[:1] + 4 * self.roundoff + relative * angles.abs()

    def follows(self, angles: Tensor, tokens: slice = slice(None)) -> bool:
        """Whether these (tokens, pairs) are its angles, counted from the first of the `tokens`."""
        ratios = self.ratios[:, tokens]
        off = (
            ratios * ratios[:, :1].conj() * torch.polar(torch.ones_like(angles), angles[..., :1, :] - angles)
        ).angle()
        return bool((off.abs() <= 2 * self.allowance(angles.abs().amax(-2, keepdim=True))).all())

    def steps(self, first: int, count: int, stride: int = 1) -> Tensor:
        """(N, 1, pairs): the mean angle between neighbours, along `count` tokens from the `first`."""
        ratios = self.ratios[:, first : first + count * stride : stride]
        between = ratios[:, 1:] * ratios[:, :-1].conj()
        # Measured from the first, so that a half turn does not come out as π and -π.
        return between[:, :1].angle() + (between * between[:, :1].conj()).angle().mean(1, keepdim=True)

    def frequencies_along(self, positions: Tensor) -> Tensor | None:
        """For each pair, if its angles are these positions times one number in every head."""
        ratios, offsets = self.ratios[0], (positions - positions[0])[:, None]
        at = int(positions.diff().argmin())
        rough = (ratios[at + 1] * ratios[at].conj()).angle() / (offsets[at + 1] - offsets[at])
        # What that leaves at the last token is less than a half turn, and is spread over the whole run.
        frequencies = rough + (ratios[-1] * (-1j * rough * offsets[-1]).exp()).angle() / offsets[-1]
        return frequencies if self.follows(positions[:, None] * frequencies) else None

    @property
    def pairing(self) -> str:
        gaps = self.pairs[:, 1] - self.pairs[:, 0]
        return "neighbours" if (gaps == 1).all() else "halves"


def turn_of(vectors: Vectors, table_roundoff: float) -> Turn | None:
    """None if there is nothing to measure: no table, or no run of tokens that all its heads share."""
    if not vectors.tables or vectors.is_shifted:
        return None
    run = vectors.in_first_stream.any(0)
    roundoff = max(vectors.stretch.roundoff, table_roundoff)
    turn = Turn(equal_tokens(vectors)[:, :, run], vectors.tokens[:, run], roundoff, table_roundoff)
    return turn if run.sum() > 1 else None
