"""Right subjects that each lean on one thing that a GPU does, and a wrong one that must still be caught."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def backend(name):
    def attention(query, key, value, is_causal=False):
        with sdpa_kernel(getattr(SDPBackend, name)):
            return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    return attention


def on_the_current_card(query, key, value):
    current = torch.zeros(1, dtype=query.dtype, device=query.device.type)
    return F.scaled_dot_product_attention(query + current, key, value)


class Heads(nn.Module):
    """Its projections are convolutions if asked, which cuDNN takes in TF32 by default."""

    def __init__(self, convolves=False, causal=False, scaled=True):
        super().__init__()
        self.num_heads, self.convolves, self.causal, self.scaled = 4, convolves, causal, scaled
        self.qkv, self.out = nn.Conv1d(64, 192, 1) if convolves else nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        fused = self.qkv(x.mT).mT if self.convolves else self.qkv(x)
        q, k, v = fused.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(
            q, k, v, is_causal=self.causal, scale=None if self.scaled else 1.0
        )
        return self.out(heads.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    """It ignores the label -1 and has 40 positions, and declares neither."""

    def __init__(self, needs_device=False):
        super().__init__()
        self.needs_device, self.attention = needs_device, Heads(causal=True)
        self.tokens, self.places, self.head = nn.Embedding(48, 64), nn.Embedding(40, 64), nn.Linear(64, 48)

    def forward(self, idx, targets=None):
        if self.needs_device and idx.is_cpu:
            raise RuntimeError("it has no kernel for a CPU")
        x = self.tokens(idx) + self.places(torch.arange(idx.size(1), device=idx.device))
        logits = self.head(x + self.attention(x))
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


def siglip(x, y, logit_scale, logit_bias):
    logits = x @ y.T * logit_scale + logit_bias
    signs = 2 * torch.eye(len(x), dtype=x.dtype, device=x.device) - 1
    return -F.logsigmoid(signs * logits).sum() / len(x)


def in_tf32(subject):
    torch.backends.cuda.matmul.allow_tf32 = True
    return subject
