"""Modules with a KV cache, in the ways that people start and carry one, and their slips."""

import math

import torch
from torch import nn

from gallery.mha import faulty, right
from gallery.mha.probing import EDGE, POSITIONS, Bare, turned


class Cached(Bare):
    """Causal and rotary. It returns a pair of keys and values, and has a method for each step."""

    def places(self, past, count):
        return torch.arange(past, past + count)

    def join(self, old, new):
        return torch.cat([old, new], 2)

    def rule(self, queries, keys):
        return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)

    def kept(self, whole, new):
        return whole

    def project(self, x, past):
        q, k, v = (self.split(layer(x)) for layer in (self.q, self.k, self.v))
        places = self.places(past, x.size(1))
        return turned(q, places), turned(k, places), v

    def mix(self, q, k, v, keep=None):
        keep = self.rule(q.size(2), k.size(2)) if keep is None else keep
        weights = (q @ k.mT * self.factor()).masked_fill(~keep, -math.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))

    def forward(self, x, past_kv=None):
        q, *new = self.project(x, past_kv[0].size(2) if past_kv else 0)
        whole = tuple(map(self.join, past_kv, new)) if past_kv else tuple(new)
        return self.mix(q, *whole), self.kept(whole, tuple(new))


class FillsADict(Cached):
    def forward(self, x, cache=None):
        q, k, v = self.project(x, cache["k"].size(2) if cache else 0)
        if cache:
            k, v = self.join(cache["k"], k), self.join(cache["v"], v)
        if cache is not None:
            cache.update(k=k, v=v)
        return self.mix(q, k, v)


class Updates(Cached):
    """Its cache is an object from elsewhere, and it leaves the causal rule to the mask."""

    def forward(self, x, mask=None, past_key_values=None):
        q, k, v = self.project(x, 0 if past_key_values is None else past_key_values.get_seq_length(3))
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, 3)
        if mask is None:
            return self.mix(q, k, v, torch.tensor(True))
        return self.mix(q, k, v, mask[:, None] if mask.ndim == 3 else mask)


class HoldsBuffers(Cached):
    held = None

    def setup_cache(self, batch_size, max_length, dtype):
        self.held = torch.zeros(2, batch_size, 2, max_length, 8, dtype=dtype)

    def slots(self, start, count):
        return slice(start, start + count)

    def forward(self, x, start_pos=0):
        q, k, v = self.project(x, start_pos)
        if self.held is not None:
            self.held[..., self.slots(start_pos, x.size(1)), :] = torch.stack([k, v])
            k, v = self.held[..., : start_pos + x.size(1), :]
        return self.mix(q, k, v)


class CachedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = HoldsBuffers(), nn.LayerNorm(16)

    def forward(self, x, start_pos=0):
        return x + self.attention(self.norm(x), start_pos)


def changed(base, **steps):
    return type(base.__name__, (base,), steps)()


def slip(name, twin, cause, fault=POSITIONS, **steps):
    return faulty(name, changed(type(twin), **steps), twin, fault, cause)


returns_a_pair = right("returns_a_pair", Cached())
fills_a_dict = right("fills_a_dict", FillsADict())
updates_an_object = right("updates_an_object", Updates())
holds_buffers = right("holds_buffers", HoldsBuffers())

cached_turns_restart = slip(
    "cached_turns_restart",
    updates_an_object,
    "positions restart in each part",
    places=lambda _, past, count: torch.arange(count),
)
cached_rule_top_left = slip(
    "cached_rule_top_left",
    fills_a_dict,
    "the triangle starts at the first key",
    EDGE,
    rule=lambda _, queries, keys: torch.ones(queries, keys, dtype=torch.bool).tril(),
)
cached_chunks_see_one_more = slip(
    "cached_chunks_see_one_more",
    returns_a_pair,
    "with a past, the triangle is one key late",
    EDGE,
    rule=lambda _, q, k: torch.ones(q, k, dtype=torch.bool).tril(k - q + (k > q)),
)
cache_keeps_the_last_part = slip(
    "cache_keeps_the_last_part", returns_a_pair, "only the new keys are returned", kept=lambda _, __, new: new
)
cache_is_never_read = slip(
    "cache_is_never_read",
    returns_a_pair,
    "the past is dropped",
    join=lambda _, old, new: new,
    places=lambda _, past, count: torch.arange(count),
)
cache_written_at_the_front = slip(
    "cache_written_at_the_front",
    holds_buffers,
    "each part overwrites the first slots",
    slots=lambda _, start, count: slice(count),
)
