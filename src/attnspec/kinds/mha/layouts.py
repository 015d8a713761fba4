"""How the tokens of a scene, (B, L, E), lie in a module's own tensors."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from attnspec.core.errors import Rejected
from attnspec.core.reasons import by_fit

Grid = tuple[int, ...]


@dataclass
class Shape:
    """What the `layout` convention leaves open."""

    rank: int = 1  # of the grid that the tokens fill row by row; 1 is a sequence
    folded: bool = False  # the tensor has an axis for each side of the grid, and not one for all its tokens
    prefix: int = 0  # tokens before the grid, such as a class token
    grids: dict[int, Grid] = field(default_factory=dict)  # by length, where it is not the squarest
    output: str = "alike"  # or "rows" for (B, L, ·) whatever it took, or "pooled" with no row for each token
    patterned: bool = False  # by design, some tokens do not see some others
    is_one_window: bool = False  # its sequence is all the cells of one window of a grid

    def grid(self, length: int) -> Grid:
        if length <= self.prefix:
            raise Rejected(by_fit(f"it takes {self.prefix} tokens before its grid"))
        return self.grids.get(length) or squarest(length - self.prefix, self.rank)

    def laid_out(self, tokens: Tensor, layout: str) -> Tensor:
        if self.folded:
            tokens = torch.unflatten(tokens, 1, self.grid(tokens.shape[1]))
        if layout == "channels_first":
            return tokens.movedim(-1, 1).contiguous()
        return from_batch_first(tokens, layout)

    def tokens_in(self, result: Tensor, layout: str, batch: int, length: int) -> Tensor | None:
        """(B, L, ·), or (B, 1, ·) if it is pooled. None if this result is not the output."""
        if self.output == "pooled":
            return pooled(result, layout, batch) if result.is_floating_point() else None
        if self.output == "rows":
            return result if result.shape[:-1] == (batch, length) else None
        if layout == "channels_first" and result.ndim > 2:
            result = result.movedim(1, -1)
        sides = self.grid(length) if self.folded else (length,)
        rows = {"unbatched": (length,), "sequence_first": (length, batch)}.get(layout, (batch, *sides))
        return to_batch_first(result, layout).flatten(1, -2) if result.shape[:-1] == rows else None


def pooled(result: Tensor, layout: str, batch: int) -> Tensor | None:
    if layout == "unbatched" or (layout == "sequence_first" and result.ndim > 2):
        result = to_batch_first(result, layout)
    return result.reshape(batch, 1, -1) if result.shape[:1] == (batch,) and result.numel() else None


def squarest(cells: int, rank: int) -> Grid:
    """Wide for an even count and tall for an odd one, so that sides which were swapped show either way."""
    if rank == 1:
        return (cells,)
    side = max(side for side in range(1, math.isqrt(cells) + 1) if cells % side == 0 and side**rank <= cells)
    rest = squarest(cells // side, rank - 1)
    return (*rest, side) if cells % 2 else (side, *rest)


def from_batch_first(tokens: Tensor, layout: str) -> Tensor:
    if layout == "unbatched":
        return tokens[0]
    return tokens.transpose(0, 1).contiguous() if layout == "sequence_first" else tokens


def to_batch_first(tokens: Tensor, layout: str) -> Tensor:
    return tokens[None] if layout == "unbatched" else from_batch_first(tokens, layout)
