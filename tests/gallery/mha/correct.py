"""Right modules, in the storages, call forms and architectures that people use."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from gallery.mha import right


class Handout(nn.Module):
    """Fused and unbiased, with no head count to read, and the weights returned beside the output."""

    def __init__(self):
        super().__init__()
        self.fused, self.output = nn.Linear(8, 24, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (2, 4)).transpose(1, 2) for t in self.fused(x).chunk(3, dim=-1))
        weights = (q @ k.mT / 2).softmax(-1)
        return self.output((weights @ v).transpose(1, 2).flatten(2)), weights


class Steps(nn.Module):
    """Separate projections, with a method for each step that a fault may replace."""

    def __init__(self, kv_heads=4, window=None):
        super().__init__()
        self.num_heads, self.window = 4, window
        self.q, self.out = nn.Linear(24, 24), nn.Linear(24, 24)
        self.k, self.v = nn.Linear(24, 6 * kv_heads), nn.Linear(24, 6 * kv_heads)
        self.drop = nn.Dropout(0.1)

    def project(self, x, context):
        return self.q(x), self.k(context), self.v(context)

    def split(self, x):
        return x.unflatten(-1, (-1, 6)).transpose(1, 2)

    def position(self, q, k, v):
        return q, k, v

    def share(self, k, v):
        return (t.repeat_interleave(4 // t.size(1), 1) for t in (k, v))

    def score(self, q, k):
        return q @ k.mT / math.sqrt(6)

    def rule(self, ahead, causal):
        near = ahead.abs() < (self.window or math.inf)
        return near & (ahead <= 0) if causal else near

    def pad(self, keep, padding):
        return keep & ~padding[:, None, None]

    def weigh(self, scores, keep):
        return self.drop(scores.masked_fill(~keep, torch.finfo(scores.dtype).min).softmax(-1))

    def merge(self, heads):
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x, context=None, mask=None, key_padding_mask=None, causal=False):
        q, k, v = self.position(*map(self.split, self.project(x, x if context is None else context)))
        k, v = self.share(k, v)
        keep = self.rule(torch.arange(k.size(2)) - torch.arange(q.size(2))[:, None], causal)
        if mask is not None:
            keep = keep & (mask[:, None] if mask.ndim == 3 else mask)
        if key_padding_mask is not None:
            keep = self.pad(keep, key_padding_mask)
        return self.merge(self.weigh(self.score(q, k), keep) @ v)


class Rotating(Steps):
    def __init__(self, turned=6, neighbours=False):
        super().__init__(kv_heads=2)
        self.rope_theta, self.rotary_dim, self.neighbours = 500.0, turned, neighbours

    def turn(self, x, base=500.0):
        turned, rest = x.split([self.rotary_dim, 6 - self.rotary_dim], -1)
        angles = torch.arange(x.size(2))[:, None] / base ** (
            torch.arange(0, self.rotary_dim, 2) / self.rotary_dim
        )
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.neighbours else turned.chunk(2, -1)
        pair = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.cat([torch.stack(pair, -1 if self.neighbours else -2).flatten(-2).to(x.dtype), rest], -1)

    def position(self, q, k, v):
        return self.turn(q), self.turn(k), v


class Alibi(Steps):
    def slopes(self):
        return 4.0 ** -torch.arange(1, 5)

    def score(self, q, k):
        distance = (torch.arange(k.size(2)) - torch.arange(q.size(2))[:, None]).abs()
        return super().score(q, k) - (self.slopes()[:, None, None] * distance).to(q.dtype)


class Normed(Steps):
    def __init__(self):
        super().__init__()
        self.q_norm, self.k_norm = nn.RMSNorm(6, eps=1e-6), nn.RMSNorm(6, eps=1e-6)

    def position(self, q, k, v):
        return self.q_norm(q), self.k_norm(k), v


class Transposed(nn.Module):
    """GPT-2's storage, with a causal buffer that caps the length."""

    def __init__(self):
        super().__init__()
        self.w_in, self.b_in = nn.Parameter(torch.zeros(16, 48)), nn.Parameter(torch.zeros(48))
        self.w_out = nn.Parameter(torch.zeros(16, 16))
        self.register_buffer("triangle", torch.ones(32, 32).tril().bool())

    def forward(self, x):
        q, k, v = (x @ self.w_in + self.b_in).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, self.triangle[: x.size(1), : x.size(1)])
        return heads.transpose(1, 2).flatten(2) @ self.w_out


class PerHead(nn.Module):
    """GPT-NeoX's storage, in another order, with the sequence first."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.batch_first = nn.Linear(12, 36), nn.Linear(12, 12), False

    def forward(self, x):
        v, q, k = self.a(x).unflatten(-1, (3, 3, 4)).permute(3, 1, 2, 0, 4)
        return self.b(F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2))


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.first, self.second = attention, nn.LayerNorm(24), nn.LayerNorm(24)
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24), nn.Dropout(0.1))

    def forward(self, x, key_padding_mask=None, causal=False):
        x = x + self.attention(self.first(x), key_padding_mask=key_padding_mask, causal=causal)
        return x + self.mlp(self.second(x))


handout = right("handout", Handout())
torch_module = right("torch_module", nn.MultiheadAttention(32, 4))
torch_decoder_layer = right("torch_decoder_layer", nn.TransformerDecoderLayer(16, 2, 32))
# An activation that torch does not recognise keeps the layer off its fast path.
slow_encoder_layer = right(
    "slow_encoder_layer", nn.TransformerEncoderLayer(16, 2, 32, activation=torch.relu, batch_first=True)
)
separate = right("separate", Steps())
grouped = right("grouped", Steps(kv_heads=2))
windowed = right("windowed", Steps(window=4))
rotary = right("rotary", Rotating())
partial_rotary = right("partial_rotary", Rotating(4, neighbours=True))
alibi = right("alibi", Alibi())
normed = right("normed", Normed())
transposed = right("transposed", Transposed())
per_head = right("per_head", PerHead())
block = right("block", Block(Steps()))
