"""The parts of torch that need a few lines before they can be audited."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

sdpa_math = sdpa_kernel(SDPBackend.MATH)(torch.nn.functional.scaled_dot_product_attention)


def flex(compiled: bool = False) -> Callable[..., Any]:
    """Options reach flex_attention as they do in a model: through mask_mod and score_mod."""
    # Without fullgraph, one call that raises leaves every later one uncompiled.
    kernel = torch.compile(flex_attention, dynamic=False, fullgraph=True) if compiled else flex_attention

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        window: int | None = None,
        bias: Tensor | None = None,
        softcap: float | None = None,
        scale: float | None = None,
    ) -> Any:
        (batch, heads, queries, _), keys = q.shape, k.size(2)
        biases = None if bias is None else bias.expand(batch, heads, queries, keys)

        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            near = (i - j).abs() <= (queries + keys if window is None else window)
            return near & (j <= i) if causal else near

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            capped = softcap * torch.tanh(score / softcap) if softcap else score
            return capped if biases is None else capped + biases[b, h, i, j]

        masked = causal or window is not None
        blocks = create_block_mask(mask_mod, None, None, queries, keys, q.device) if masked else None
        return kernel(q, k, v, score_mod, blocks, scale, enable_gqa=heads != k.size(1))

    return attention
