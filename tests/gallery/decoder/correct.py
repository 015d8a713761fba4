"""Right decoders, which between them use each way to take a mask, a cache and targets."""

import torch
from torch import nn
from torch.nn import functional as F

from gallery.decoder import right

VOCABULARY, WIDTH, HEADS, CONTEXT = 29, 16, 2, 150


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )
        self.mlp = mlp

    def forward(self, x, attend):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@right
class Plain(nn.Module):
    """Tokens in and logits out, with learned positions."""

    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block(self.mlp()) for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.run(tokens)[0]

    def run(self, tokens, real=None, positions=None, past=None, documents=None):
        start = past[0][0].size(2) if past else 0
        keys = torch.arange(start + tokens.size(1))
        positions = self.positions(keys, real, start) if positions is None else positions
        x, present = self.embedded(tokens, positions), []
        for layer, block in enumerate(self.blocks):

            def attend(q, k, v, layer=layer):
                q, k = self.turned(q, positions), self.turned(k, positions)
                if past:
                    k, v = (torch.cat(pair, 2) for pair in zip(self.recall(past, layer), (k, v), strict=True))
                present.append((k, v))
                visible = self.visible(keys[start:, None], keys, layer)
                return self.weights(q @ k.mT / q.size(-1) ** 0.5, self.hide(visible, real, documents)) @ v

            x = block(x, attend)
        return self.head(x), tuple(present)

    def mlp(self):
        return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def positions(self, keys, real, start):
        return (keys[None] if real is None else (real.long().cumsum(1) - 1).clamp(min=0))[:, start:]

    def embedded(self, tokens, positions):
        return self.embed(tokens) + self.places(positions)

    def turned(self, x, positions):
        return x

    def recall(self, past, layer):
        return past[layer]

    def visible(self, queries, keys, layer):
        return keys <= queries

    def hide(self, visible, real, documents):
        return visible if real is None else visible & real.bool()[:, None, None]

    def weights(self, scores, visible):
        return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)

    def loss(self, logits, targets, ignored=-100):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=ignored)


@right
class CentredScores(Plain):
    """Subtracts each row's mean before masking, so later tokens change the rounding and nothing else."""

    def weights(self, scores, visible):
        return super().weights(scores - scores.mean(-1, keepdim=True), visible)


@right
class Nano(Plain):
    """nanoGPT's call: only the last logits unless it has targets, of which -1 is ignored."""

    def forward(self, idx, targets=None):
        logits = F.dropout(self.run(idx)[0], 0.1, self.training)
        return (logits[:, -1:], None) if targets is None else (logits, self.loss(logits, targets, -1))


@right
class Rotary(Plain):
    """transformers' call, with a cache of tuples."""

    base = 10_000

    def forward(self, input_ids, attention_mask=None, past_key_values=None, labels=None, use_cache=False):
        logits, present = self.run(input_ids, attention_mask, past=past_key_values)
        loss = None if labels is None else self.shifted_loss(logits, labels)
        return {"loss": loss, "logits": logits, "past_key_values": present if use_cache else None}

    def shifted_loss(self, logits, labels):
        return self.loss(logits[:, :-1], labels[:, 1:])

    def embedded(self, tokens, positions):
        return self.embed(tokens)

    def turned(self, x, positions):
        a, b = x.chunk(2, -1)
        angles = positions[:, None, :, None] * self.base ** -(torch.arange(a.size(-1)) / a.size(-1))
        cos, sin = angles.cos().to(x), angles.sin().to(x)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


@right
class Windowed(Rotary):
    def visible(self, queries, keys, layer):
        return (keys <= queries) & (keys > queries - 12)


@right
class FillsAList(Plain):
    """A cache that is filled in place, and torch's polarity."""

    def forward(self, tokens, key_padding_mask=None, cache=None):
        logits, present = self.run(
            tokens, None if key_padding_mask is None else ~key_padding_mask, past=cache
        )
        if cache is not None:
            cache[:] = present
        return logits


@right
class KeepsItsCache(Plain):
    def forward(self, tokens, start_pos=0):
        past = [(k[:, :, :start_pos], v[:, :, :start_pos]) for k, v in self.kept] if start_pos else None
        logits, present = self.run(tokens, past=past)
        self.kept = [(k.detach(), v.detach()) for k, v in present]
        return logits


@right
class Packed(Plain):
    def forward(self, tokens, position_ids=None, document_ids=None):
        return self.run(tokens, positions=position_ids, documents=document_ids)[0]

    def hide(self, visible, real, documents):
        return (
            visible if documents is None else visible & (documents[:, None] == documents[..., None])[:, None]
        )


class Router(nn.Module):
    def __init__(self, admit):
        super().__init__()
        self.gate, self.admit = nn.Linear(WIDTH, 3), admit
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        (weight, choice), y = self.gate(x).softmax(-1).max(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            own = self.admit(choice == number)
            y[own] = expert(x[own]) * weight[own][:, None]
        return y


@right
class Experts(Plain):
    """A mixture of experts, with a z-loss and a pad token that only its loss knows."""

    def forward(self, tokens, targets=None):
        logits = self.run(tokens)[0]
        if targets is None:
            return logits
        return self.loss(logits, targets, 0) + 1e-2 * logits.logsumexp(-1).square().mean(), logits

    def mlp(self):
        return Router(type(self).admit)

    @staticmethod
    def admit(chosen):
        return chosen


@right
class SetsUpItsCache(Plain):
    """gpt-fast's call: one row of positions says where in a preallocated cache to write."""

    slots = None

    def setup_caches(self, max_batch_size, max_seq_length):
        shape = (len(self.blocks), 2, max_batch_size, HEADS, max_seq_length, WIDTH // HEADS)
        self.slots = self.head.weight.new_zeros(shape)

    def forward(self, idx, input_pos=None):
        if self.slots is None or input_pos is None:
            return self.run(idx)[0]
        start, end = int(input_pos[0]), int(input_pos[-1]) + 1
        logits, present = self.run(idx, past=[tuple(pair) for pair in self.slots[..., :start, :]])
        self.slots[..., :end, :] = torch.stack([torch.stack(pair) for pair in present])
        return logits


class History:
    def __init__(self):
        self.layers = None


@right
class MakesACacheObject(Plain):
    """A mask that it cannot do without, True at padding, and a result that is not its cache."""

    def new_cache(self):
        return History()

    def forward(self, x, pad_mask, cache=None):
        logits, present = self.run(x, ~pad_mask, past=cache and cache.layers)
        if cache:
            cache.layers = present
        return logits, logits.softmax(-1)


@right
class LossAlone(Plain):
    """Given labels, it shifts them and returns nothing but the loss."""

    def forward(self, x, y=None):
        logits = self.run(x)[0]
        return logits if y is None else self.loss(logits[:, :-1], y[:, 1:])
