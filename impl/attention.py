"""Scaled dot-product attention: softmax(scale · q kᵀ + bias) v, over the keys that each query may see."""

from typing import Literal, overload

import torch
from torch import Tensor


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_weights: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,  # (..., L, D)
    k: Tensor,  # (..., S, D)
    v: Tensor,  # (..., S, Dv)
    mask: Tensor | None = None,  # broadcasts to (..., L, S)
    *,
    causal: bool = False,
    scale: float | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Give each query a weighted mean of the values, (..., L, Dv), and on request the weights, (..., L, S).

    A bool mask keeps the keys where it is True; a float mask is added to the scores. With `causal`,
    query i sees keys 0 to i. A query that sees no key gets zeros. The default scale is 1/√D.
    """
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"mask must be bool (True keeps) or floating point (added), not {mask.dtype}")
    if scale is None:
        scale = q.size(-1) ** -0.5

    # Half precision overflows in q·k and loses the small terms of a long sum, so work in float32 or better.
    dtype = q.dtype
    q, k, v = (t.to(torch.promote_types(dtype, torch.float32)) for t in (q, k, v))

    scores = (q * scale) @ k.mT  # (..., L, S)
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    if causal:
        past = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
        scores = scores.where(past, -torch.inf)

    weights = softmax_or_zeros(scores)
    output = (weights @ v).to(dtype)
    return (output, weights.to(dtype)) if return_weights else output


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Softmax along each row, but zeros where the whole row is -inf and softmax would be 0/0."""
    empty = scores.isneginf().all(dim=-1, keepdim=True)
    # Clearing the NaNs afterwards would leave them in the backward pass, so never make them.
    return scores.masked_fill(empty, 0).softmax(dim=-1).masked_fill(empty, 0)
