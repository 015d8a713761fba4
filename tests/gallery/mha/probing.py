"""Faults that probing could take for a convention or a limit, and right modules that it could condemn."""

import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

from gallery.mha import faulty, right

SCALE, MASK, PATH = "scale and normaliser", "mask meaning", "option lost on one path"
POSITIONS, EDGE = "positions, padding, cache", "causal or window edge"


class Bare(nn.Module):
    """Two heads of width 8. Subclasses give it a signature."""

    def __init__(self, **attributes):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        for name, value in {"num_heads": 2, **attributes}.items():
            setattr(self, name, value)

    def factor(self):
        return 8**-0.5

    def weigh(self, x, source=None, keep=None, turn=lambda t: t):
        source = x if source is None else source
        scores = turn(self.split(self.q(x))) @ turn(self.split(self.k(source))).mT * self.factor()
        return (scores if keep is None else scores.masked_fill(~keep, -math.inf)).softmax(-1)

    def split(self, x):
        return x.unflatten(-1, (2, 8)).transpose(1, 2)

    def attend(self, x, source=None, **how):
        heads = self.weigh(x, source, **how) @ self.split(self.v(x if source is None else source))
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.attend(x)


def triangle(x, diagonal=0):
    return torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril(diagonal)


def turned(x, positions):
    angles = positions[..., None, :, None] * 1e4 ** -(torch.arange(4) / 4)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1).to(
        x.dtype
    )


def with_forward(forward, name="Module", **attributes):
    return type(name, (Bare,), {"forward": forward})(**attributes)


def add(name, module, *fault):
    """With a twin, a kind of fault and its cause, it is faulty."""
    globals()[name] = faulty(name, module, *fault) if fault else right(name, module)
    return module


# Names and attributes that promise something.

bare = add("bare", Bare())
named = add("named_causal", with_forward(lambda m, x: m.attend(x, keep=triangle(x)), "CausalSelfAttention"))
add(
    "sees_the_future",
    with_forward(Bare.forward, "CausalSelfAttention"),
    named,
    EDGE,
    "not causal, despite its name",
)
add("named_non_causal", with_forward(Bare.forward, "NonCausalAttention"))
add("causal_by_mask", with_forward(lambda m, x, mask=None: m.attend(x, keep=mask), "CausalAttention"))
keeps = add("keeps", with_forward(lambda m, x, keep_mask=None: m.attend(x, keep=keep_mask)))
inverted = with_forward(
    lambda m, x, keep_mask=None: m.attend(x, keep=None if keep_mask is None else ~keep_mask)
)
add("keep_mask_inverted", inverted, keeps, MASK, "True hides in a keep_mask")


def sequence_first(m, x):
    return m.attend(x.transpose(0, 1)).transpose(0, 1)


by_length = add("says_sequence_first", with_forward(sequence_first, batch_first=False))
add(
    "batch_first_ignored",
    with_forward(sequence_first, batch_first=True),
    by_length,
    PATH,
    "the layout is not kept",
)
add(
    "silently_sequence_first",
    with_forward(sequence_first),
    by_length,
    PATH,
    "it mixes the first axis",
    "hazard",
)


class RotaryEmbedding(nn.Module):
    def forward(self, x):
        return turned(x, torch.arange(x.size(2)))


rotating = add("holds_rotary", with_forward(lambda m, x: m.attend(x, turn=m.rope), rope=RotaryEmbedding()))
add("rotary_never_called", Bare(rope=RotaryEmbedding()), rotating, POSITIONS, "its rotary module is unused")
add("spare_matrix", Bare(spare=nn.Linear(16, 16)), bare, PATH, "one of its matrices is never used", "hazard")

# The scale.


class Scaled(Bare):
    def factor(self):
        return self.scale


class TakesAScale(Scaled):
    def __init__(self, scale):
        super().__init__(scale=scale)


class T5Attention(Scaled):
    pass


held = add("holds_its_scale", Scaled(scale=8**-0.5))
add("holds_model_width", Scaled(scale=16**-0.5), held, SCALE, "an attribute holds 1/√(model width)")
add("holds_no_root", Scaled(scale=1 / 8), held, SCALE, "an attribute holds 1/d")
add("holds_the_root", Scaled(scale=8**0.5), held, SCALE, "it multiplies by an attribute that holds √d")
add("given_its_scale", TakesAScale(1 / 8))
add("published_scale", T5Attention(scale=1.0))
add("unrelated_scale", Bare(scale=2.0))
gemma = SimpleNamespace(query_pre_attn_scalar=16)
configured = add("configured_scale", Scaled(scale=16**-0.5, config=gemma))
add("config_ignored", Bare(config=gemma), configured, SCALE, "the config's scale is ignored")

# What it offers.


def misspelt_mask(m, x, mask=None):
    return m.attend(x, keep=None if mask is None else maks)  # noqa: F821


def as_numbers(m, x, mask=None):
    return m.attend(x, keep=None if mask is None else (1.0 - mask) == 0)


def flagged(keep):
    return with_forward(lambda m, x, causal=False: m.attend(x, keep=keep(x) if causal else None))


numbers = add("mask_of_numbers", with_forward(as_numbers))
add("mask_raises", with_forward(misspelt_mask), numbers, MASK, "a NameError on every masked call")
flag = add("flag", flagged(triangle))
add("flag_breaks", flagged(lambda x: triangle(x.mT)), flag, EDGE, "the triangle has the size of the width")


class Overwrites(Bare):
    def weigh(self, *tokens):
        return super().weigh(*tokens).mul_(1)


class BreaksInTraining(Bare):
    def weigh(self, *tokens):
        return F.dropout(super().weigh(*tokens), self.rate) if self.training else super().weigh(*tokens)


add("backward_breaks", Overwrites(), bare, "backward only", "it overwrites what the softmax saved")
add("training_breaks", BreaksInTraining(), bare, PATH, "training reads an attribute that is missing")


def returning(weights):
    return with_forward(
        lambda m, x, need_weights=False: (m.attend(x), weights(m.weigh(x)) if need_weights else None)
    )


returns = add("returns_weights", returning(lambda weights: weights))
add(
    "weights_transposed",
    returning(lambda weights: weights.mT),
    returns,
    PATH,
    "the returned weights are transposed",
)
add(
    "weights_alone",
    with_forward(lambda m, x, return_attention=False: m.weigh(x) if return_attention else m.attend(x)),
)
crossing = add("crossing", with_forward(lambda m, x, context=None: m.attend(x, context)))
reshaped = with_forward(
    lambda m, x, context=None: m.attend(x, None if context is None else context.view(x.shape))
)
add("context_of_one_length", reshaped, crossing, PATH, "the context is given the shape of the tokens")


def two_masks(m, x, context=None, mask=None, context_mask=None):
    """The mask of the tokens hides keys only when the tokens are the keys."""
    if context is not None and mask is not None:
        return m.attend(x, context) * mask.view(len(x), x.size(1), 1)
    return m.attend(x, context, keep=None if mask is None else mask.view(len(x), 1, 1, x.size(1)))


add("two_masks", with_forward(two_masks))


def placed(used):
    def forward(m, x, positions=None):
        counted = torch.arange(x.size(1))
        return m.attend(x, turn=lambda t: turned(t, positions if used and positions is not None else counted))

    return with_forward(forward)


def table_in_pairs(m, x, cos, sin):
    return m.attend(
        x, turn=lambda t: t * cos + torch.stack([-t[..., 1::2], t[..., ::2]], -1).flatten(-2) * sin
    )


add("positions_ignored", placed(used=False), add("placed", placed(used=True)), POSITIONS, "it counts from 0")
add("table_in_pairs", with_forward(table_in_pairs))

# Parameters of unknown name.


def odd_flag(diagonal):
    return with_forward(
        lambda m, x, unidirectional=False: m.attend(x, keep=triangle(x, diagonal) if unidirectional else None)
    )


add("odd_flag_late", odd_flag(1), add("odd_flag", odd_flag(0)), EDGE, "one future key, under an unknown name")
odd_mask = add("odd_mask", with_forward(lambda m, x, edges=None: m.attend(x, keep=edges)))
one_sided = with_forward(
    lambda m, x, edges=None: m.attend(x, keep=None if edges is None else edges | ~triangle(x))
)
add("odd_mask_one_sided", one_sided, odd_mask, MASK, "a mask of unknown name hides no later key")

# Blocks.


class Twice(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second, self.conv = Bare(), second, nn.Conv1d(16, 16, 3, padding=1, groups=16)

    def forward(self, x):
        x = x + self.first(x)
        return x + self.second(x + self.conv(x.mT).mT)


two = add("two_attentions", Twice(Bare()))
add(
    "second_misscaled",
    Twice(Scaled(scale=1 / 8)),
    two,
    SCALE,
    "the second attention of a block has scale 1/d",
)
add("frozen", Bare().requires_grad_(False))
