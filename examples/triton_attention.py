"""A small flash-style forward kernel in Triton, and a faulty twin. Without a GPU it is interpreted.

attnspec audit examples/triton_attention.py:attention
attnspec audit examples/triton_attention.py:faulty_attention
"""

import os

import torch

INTERPRETED = not torch.cuda.is_available()
if INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

TILE = 64


@triton.jit
def kernel(
    Q, K, V, Out, queries, keys, width, scale,
    CAUSAL: tl.constexpr, HIDES_FILLER: tl.constexpr, TILE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """One tile of queries of one head, against all its keys."""
    head, lanes = tl.program_id(0), tl.arange(0, LANES)[None, :]
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    own, real = (head * queries + rows) * width + lanes, (rows < queries) & (lanes < width)
    q = tl.load(Q + own, real, 0.0)
    top = tl.full((TILE, 1), float("-inf"), tl.float32)
    total, mixed = tl.zeros((TILE, 1), tl.float32), tl.zeros((TILE, LANES), tl.float32)
    for start in range(0, keys, TILE):
        columns = start + tl.arange(0, TILE)
        tile = (head * keys + columns[:, None]) * width + lanes
        inside = (columns[:, None] < keys) & (lanes < width)
        k, v = tl.load(K + tile, inside, 0.0), tl.load(V + tile, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if HIDES_FILLER:
            scores = tl.where(columns[None, :] < keys, scores, float("-inf"))
        if CAUSAL:
            scores = tl.where(columns[None, :] <= rows, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        decay, terms = tl.exp(top - new_top), tl.exp(scores - new_top)
        total = total * decay + tl.sum(terms, 1, keep_dims=True)
        mixed = mixed * decay + tl.dot(terms.to(v.dtype), v, input_precision="ieee")
        top = new_top
    tl.store(Out + own, (mixed / total).to(q.dtype), real)


def launch(q, k, v, causal, scale, hides_filler):
    batch, heads, queries, width = q.shape
    if k.shape != v.shape or k.shape != (batch, heads, k.shape[2], width):
        raise ValueError("q, k and v must differ only in length")
    if q.dtype not in (torch.float32, torch.float16):
        raise TypeError("float32 or float16 only")  # the interpreter's bfloat16 dot is wrong
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    output, lanes = torch.empty_like(q), max(16, triton.next_power_of_2(width))
    kernel[batch * heads, triton.cdiv(queries, TILE)](
        q, k, v, output, queries, k.shape[2], width, width**-0.5 if scale is None else scale,
        causal, hides_filler, TILE, lanes,
    )  # fmt: skip
    return output


def attention(q, k, v, causal=False, scale=None):
    return launch(q, k, v, causal, scale, hides_filler=True)


def faulty_attention(q, k, v, causal=False, scale=None):
    """Only a lone tile is checked for filler, so the zeros past the last key of a later one get weight."""
    return launch(q, k, v, causal, scale, hides_filler=k.shape[2] < TILE)
