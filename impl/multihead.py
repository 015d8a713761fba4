"""Multi-head self-attention, with the q, k and v projections stored apart or fused in one matrix."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from .attention import attention


class MultiHeadAttention(nn.Module, ABC):
    """Project, let each head attend with its own slice of the features, concatenate, project again."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} does not split into {heads} equal heads")
        self.num_heads = heads
        self.out_proj = nn.Linear(width, width, bias=False)

    @abstractmethod
    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return q, k and v, each shaped like x."""

    def forward(self, x: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        """Map (..., L, E) to (..., L, E). The mask is that of `attention`, broadcast to (..., H, L, L)."""
        q, k, v = (self.split_heads(t) for t in self.project(x))
        output: Tensor = self.out_proj(self.merge_heads(attention(q, k, v, mask, causal=causal)))
        return output

    def split_heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.num_heads, -1)).transpose(-3, -2)  # (..., H, L, E/H)

    def merge_heads(self, x: Tensor) -> Tensor:
        return x.transpose(-3, -2).flatten(-2)  # (..., L, E)


class SeparateMultiHeadAttention(MultiHeadAttention):
    """One matrix for each of q, k and v."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.q_proj = nn.Linear(width, width, bias=False)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)


class FusedMultiHeadAttention(MultiHeadAttention):
    """The same three matrices stacked in the order q, k, v, so that one product does the work of three."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.qkv_proj = nn.Linear(width, 3 * width, bias=False)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv: Tensor = self.qkv_proj(x)  # (..., L, 3E)
        return qkv.chunk(3, dim=-1)
