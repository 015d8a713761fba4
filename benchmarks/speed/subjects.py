"""Subjects as users write them. None is in the gallery, which the audit was developed against."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F


def online(q, k, v, causal=False, scale=None, *, tile=128, slip=""):
    """Attention by an online softmax over tiles of keys."""
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    if slip == "groups" and k.size(1) > 2:
        v = v.roll(1, 1)
    wide = torch.promote_types(q.dtype, torch.float32)
    scale = q.size(-1) ** (-1 if slip == "scale" else -0.5) if scale is None else scale
    scaled, rows = q.to(wide) * scale, torch.arange(q.size(2))[:, None]
    top, total, mixed = scaled.new_full((*q.shape[:3], 1), -math.inf), 0, 0
    for start in range(0, k.size(2) - (slip == "tail" and k.size(2) > tile), tile):
        keys, values = (x[:, :, start : start + tile].to(wide) for x in (k, v))
        scores = scaled @ (keys.detach() if slip == "backward" else keys).mT
        if causal:
            scores = scores.masked_fill(
                start + torch.arange(keys.size(2)) > rows + (slip == "edge"), -math.inf
            )
        before, top = top, top.maximum(scores.detach().amax(-1, keepdim=True))
        decay, terms = (before - top).exp(), (scores - top).exp()
        total = total * decay + terms.sum(-1, keepdim=True)
        terms = terms.half().to(wide) if slip == "precision" else terms
        mixed = mixed * (1 if slip == "rescale" else decay) + terms @ values
    return (mixed / total).to(q.dtype)


def kernel(slip=""):
    call = partial(online, slip=slip)
    return lambda q, k, v, causal=False, scale=None: call(q, k, v, causal, scale)


SLIPS = ("scale", "edge", "groups", "tail", "rescale", "precision", "backward")


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    def __init__(self, width, layers, vocabulary=256, context=128):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), part)
            for _ in range(layers)
            for part in (SelfAttention(width, 4), nn.Sequential(nn.Linear(width, width), nn.GELU()))
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.size(1)))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def siglip(x, y, log_temperature, bias):
    wide = torch.promote_types(x.dtype, torch.float32)
    x, y = F.normalize(x.to(wide), dim=-1), F.normalize(y.to(wide), dim=-1)
    logits = x @ y.T * log_temperature.to(wide).exp() + bias
    return -F.logsigmoid((2 * torch.eye(len(x)) - 1) * logits).sum() / len(x)
