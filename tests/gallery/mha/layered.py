"""Modules that no one formula covers, so that only their sites can be judged."""

import math

import torch
from torch import nn

from gallery.mha import faulty, right

HEADS, KV_HEADS, WIDTH = 4, 2, 8
LAYOUT, SELF_CONSISTENT = "head and QKV layout", "wrong but self-consistent"


def turned(x, positions, frequencies=1e4 ** -(torch.arange(4) / 4)):  # noqa: B008
    angles = positions[:, None] * frequencies.to(x.device)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(x)


class Layer(nn.Module):
    """A norm, grouped heads with norms and rotary positions, a relative bias, a gate and a residual."""

    def __init__(self, **attributes):
        super().__init__()
        self.norm, self.q_norm, self.k_norm = nn.LayerNorm(32), nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.to_q, self.gate, self.to_out = (nn.Linear(32, 32) for _ in range(3))
        self.to_kv = nn.Linear(32, 2 * KV_HEADS * WIDTH)
        self.relative_bias = nn.Embedding(9, HEADS)
        for name, value in attributes.items():
            setattr(self, name, value)

    def split(self, x):
        return x.unflatten(-1, (-1, WIDTH)).transpose(1, 2)

    def prepare(self, x):
        return self.norm(x)

    def project(self, x):
        k, v = self.to_kv(x).chunk(2, -1)
        return self.split(self.to_q(x)), self.split(k), self.split(v)

    def place(self, q, k, steps):
        return turned(self.q_norm(q), steps), turned(self.k_norm(k), steps)

    def share(self, k, v):
        return k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)

    def bias(self, steps):
        return self.relative_bias((steps[:, None] - steps).clamp(-4, 4) + 4).permute(2, 0, 1)

    def weigh(self, scores, bias):
        return (scores / math.sqrt(WIDTH) + bias).softmax(-1)

    def mix(self, q, k, v, bias):
        return self.weigh(q @ k.mT, bias) @ v

    def join(self, heads):
        return heads.transpose(1, 2).flatten(2)

    def forward(self, x):
        tokens, steps = self.prepare(x), torch.arange(x.size(1), device=x.device)
        q, k, v = self.project(tokens)
        q, k = self.place(q, k, steps)
        k, v = self.share(k, v)
        heads = self.mix(q, k, v, self.bias(steps))
        return x + self.to_out(self.join(heads) * self.gate(tokens).sigmoid())


def changed(**methods):
    return type("Layer", (Layer,), methods)()


def norm_then_drop(m, x):
    m.norm(x)
    return x


def keys_twice(m, k, v):
    v = k.repeat_interleave(2, 1)
    return v, v


layered = right("layered", Layer())
for name, methods, fault, cause in [
    ("no_softmax", {"weigh": lambda m, s, bias: s / math.sqrt(WIDTH) + bias}, SELF_CONSISTENT, "no softmax"),
    ("keys_as_values", {"share": keys_twice}, SELF_CONSISTENT, "k is passed as v"),
    ("gated_merged_flat", {"join": lambda m, h: h.reshape(len(h), -1, 32)}, LAYOUT, "no transpose back"),
    (
        "grouped_unlike",
        {"share": lambda m, k, v: (k.repeat_interleave(2, 1), v.repeat(1, 2, 1, 1))},
        LAYOUT,
        "values are shared in a cycle, and keys in blocks",
    ),
    (
        "keys_turn_backwards",
        {"place": lambda m, q, k, at: (turned(m.q_norm(q), at), turned(m.k_norm(k), -at))},
        SELF_CONSISTENT,
        "keys turn the other way",
    ),
    (
        "gains_after_turning",
        {"place": lambda m, q, k, at: (m.q_norm(turned(q, at)), m.k_norm(turned(k, at)))},
        SELF_CONSISTENT,
        "the QK norms come after the rotation",
    ),
    (
        "offsets_scrambled",
        {"bias": lambda m, at: Layer.bias(m, at).permute(1, 2, 0).reshape(HEADS, len(at), -1)},
        SELF_CONSISTENT,
        "the bias is reshaped, not permuted",
    ),
    ("norm_discarded", {"prepare": norm_then_drop}, SELF_CONSISTENT, "the result of its norm is not used"),
]:
    globals()[name] = faulty(name, changed(**methods), layered, fault, cause)
