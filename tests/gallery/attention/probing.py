"""Faults that probing could take for a convention, a limit or a parameter of no interest."""

import torch
from torch import nn

from gallery import register
from gallery.attention import BACKWARD, EDGE, HAZARD, LOST, MASK, POSITIONS, SCALE, fault, right, signatures
from gallery.attention.kernels import Eager, Flash
from gallery.attention.signatures import additive, boolean, sides


def odd_names(kernel):
    def attention(q, k, v, autoregressive=False, span=None):
        window = (None, None) if span is None else (int(span), int(span))
        return kernel(q, k, v, causal=autoregressive, offset=0, window=window).run()[0]

    return attention


def telling_names(kernel):
    def attention(q, k, v, keep_mask=None, causal=False, sliding_window=None):
        window = (None, None) if sliding_window is None else (sliding_window - 1, 0)
        return kernel(q, k, v, mask=boolean(keep_mask), causal=causal, window=window).run()[0]

    return attention


def no_options(kernel):
    return lambda q, k, v: kernel(q, k, v, causal=True).run()[0]


def cached(kernel):
    def attention(q, k, v, causal=False, offset=0, window=(-1, -1), key_lengths=None):
        call = kernel(q, k, v, causal=causal, offset=offset, window=sides(window), key_lengths=key_lengths)
        return call.run()[0]

    return attention


def right_side_only(kernel):
    def attention(q, k, v, window_right=-1):
        return kernel(q, k, v, offset=0, window=sides((-1, window_right))).run()[0]

    return attention


def two_additive_tensors(kernel):
    def attention(q, k, v, attention_mask=None, position_bias=None):
        call = kernel(q, k, v, bias=additive(position_bias))
        call.add_mask(additive(attention_mask))
        return call.run()[0]

    return attention


def like_transformers_sdpa(kernel):
    def attention(module, query, key, value, attention_mask, scaling=None, is_causal=None, **kwargs):
        causal = bool(is_causal) and attention_mask is None and query.size(2) > 1
        role = "bias" if attention_mask is not None and attention_mask.is_floating_point() else "mask"
        call = kernel(query, key, value, **{role: attention_mask}, causal=causal, offset=0, scale=scaling)
        return call.run()[0].transpose(1, 2), None

    return attention


@right(odd_names)
class oddly_named(Eager):
    pass


@fault(EDGE, oddly_named)
class odd_switch_leaks:
    """The switch `autoregressive` lets each query see the next key."""

    def causal_rule(self):
        return self.j <= self.position() + 1


@fault(EDGE, oddly_named)
class odd_window_lopsided:
    """The window `span` reaches one key further ahead than back."""

    def right_rule(self, reach):
        return super().right_rule(reach + 1)


@fault(LOST, oddly_named)
class undefined_name_when_causal:
    """The causal branch reads a name that does not exist."""

    def causal_rule(self):
        return triangle  # noqa: F821


@right(telling_names)
class well_named(Eager):
    pass


@fault(MASK, well_named)
class keep_mask_blocks:
    """True hides a key, though the parameter is called keep_mask."""

    def prepare(self):
        self.mask = None if self.mask is None else ~self.mask


@fault(EDGE, well_named)
class sliding_window_one_too_wide:
    """sliding_window=w admits w + 1 keys."""

    def left_rule(self, reach):
        return super().left_rule(reach + 1)


@fault(LOST, well_named)
class causal_flag_always_breaks:
    """Every causal call meets an accident."""

    def causal_rule(self):
        return super().causal_rule().view(-1, 1, 0)


@fault(LOST, well_named)
class breaks_unless_causal:
    """Every call without the causal rule meets an accident."""

    def prepare(self):
        self.edge = {True: 0}[self.causal]


@fault(LOST, well_named)
class breaks_with_mask_and_causal:
    """A mask and the causal rule each work, and together they meet an accident."""

    def prepare(self):
        if self.causal and self.mask is not None:
            self.mask = self.mask.triangle()


@right(no_options)
class causal_by_name(Eager):
    pass


@fault(EDGE, causal_by_name)
class causal_in_name_only:
    """It is called causal, takes no mask or flag, and sees the future."""

    def causal_rule(self):
        return self.j >= 0


@right(cached)
class narrow_domain(Eager):
    """Each of these refusals leaves the rest of its option to be tested."""

    def prepare(self):
        left, ahead = self.window
        assert (left, ahead) == (None, None) or (self.causal and ahead == 0), "causal left windows only"
        assert not self.offset or 0 < self.offset <= self.S - self.L, "the queries must lie among the keys"
        assert self.key_lengths is None or (self.key_lengths >= self.L).all(), "kv_len >= q_len"


@fault(EDGE, narrow_domain)
class left_window_too_wide:
    """The only windows that it takes reach one key too far back."""

    def left_rule(self, reach):
        return super().left_rule(reach + 1)


@fault(POSITIONS, narrow_domain)
class offset_inside_the_keys_ignored:
    """The only offsets that it takes are ignored."""

    def position(self):
        return self.i


@fault(POSITIONS, narrow_domain)
class long_lengths_ignored:
    """The only key lengths that it takes are ignored."""

    def length_rule(self):
        return self.j >= 0


@right(signatures.fused)
class sizes_need_the_flag(Eager):
    def prepare(self):
        assert self.causal or self.L == self.S, "cross-attention must be causal"
        assert self.causal or self.D <= 64, "wide heads must be causal"


@fault(EDGE, sizes_need_the_flag)
class flagged_rectangle_leaks:
    """With more keys than queries, which it takes only when causal, the edge is two keys late."""

    def causal_rule(self):
        return self.j <= self.position() + 2 * (self.L < self.S)


@fault(SCALE, sizes_need_the_flag)
class flagged_width_misscaled:
    """Heads wider than 64, which it takes only when causal, are scaled as if they were 64 wide."""

    def factor(self):
        return min(self.D, 64) ** -0.5 if self.scale is None else self.scale


@right(right_side_only)
class looks_ahead(Eager):
    pass


@fault(EDGE, looks_ahead)
class lone_right_side_ignored:
    """Its one side of a window is ignored."""

    def right_rule(self, reach):
        return self.j >= 0


@right(two_additive_tensors)
class mask_beside_a_bias(Eager):
    def add_mask(self, mask):
        self.bias = self.bias if mask is None else mask


@fault(LOST, mask_beside_a_bias)
class mask_beside_a_bias_ignored:
    """The mask is ignored, and only the bias can hide keys."""

    def add_mask(self, mask):
        pass


@right(like_transformers_sdpa)
class transformers_sdpa(Eager):
    pass


@fault(LOST, transformers_sdpa)
class transformers_is_causal_ignored:
    """With no mask, is_causal is ignored."""

    def prepare(self):
        self.causal = False


@fault(MASK, transformers_sdpa)
class transformers_boolean_mask_added:
    """A boolean mask is added to the scores."""

    def prepare(self):
        if self.mask is not None:
            self.mask, self.bias = None, self.mask.to(self.dtype)


@right(signatures.like_flash)
class flash_without_lse_gradient(Flash):
    """As flash-attn 2 and 3 are."""

    def row_term(self, upstream, lse_upstream):
        return super().row_term(upstream, 0)


@fault(BACKWARD, flash_without_lse_gradient)
class lse_gradient_negated:
    """The gradient through the log-sum-exp has the wrong sign."""

    def row_term(self, upstream, lse_upstream):
        return Flash.row_term(self, upstream, -lse_upstream)


@fault(BACKWARD, flash_without_lse_gradient)
class own_backward_always_breaks:
    """Its own backward pass meets an accident."""

    def row_term(self, upstream, lse_upstream):
        return upstream.view(-1, 0)


@fault(HAZARD, oddly_named)
class quietly_cycles_groups:
    """Key heads are shared in a cycle, and nothing says so."""

    def spread(self, x):
        return x.repeat(1, self.H // self.Hkv, 1, 1)


def plain(q, k, v, **options):
    return Eager(q, k, v, **options).run()[0]


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.d_model, self.num_heads, self.scale = 64, 4, width**-0.5

    def forward(self, q, k, v):
        return plain(q, k, v, scale=self.scale)


def near_misses(q, k, v, temperature=None, clip=None, chunk=None, slopes=None, exact=False):
    """Each parameter resembles a role and is none."""
    call = Eager(q, k, v)
    scores = call.product() / (temperature or 1)
    scores = scores if clip is None else scores.clamp(-clip, clip)
    scores = scores if slopes is None else scores - slopes.view(-1, 1, 1) * (call.i - call.j).abs()
    scores = scores.masked_fill(call.i // chunk != call.j // chunk, -torch.inf) if chunk else scores
    return call.finish((scores.double() if exact else scores).softmax(-1).to(scores.dtype) @ call.values())


def causal_self_attention_only(q, k, v, causal=False):
    """It never offered more keys than queries, so that accident is a limit."""
    return plain(q, k, v, mask=torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril() if causal else None)


def always_causal_with_a_mask(q, k, v, mask=None):
    return plain(q, k, v, mask=boolean(mask), causal=True)


def non_causal_attention(q, k, v):
    return plain(q, k, v)


def causal_lm_attention(q, k, v, mask=None):
    """Its caller's mask makes it causal."""
    return plain(q, k, v, mask=boolean(mask))


def linear_memory_attention(q, k, v):
    return plain(q, k, v)


def dropout_as_a_layer(q, k, v, dropout=None):
    call = Eager(q, k, v)
    weights = call.scores().softmax(-1)
    return call.finish((weights if dropout is None else dropout(weights)) @ call.values())


scaled_by_head_width, scaled_by_model_width = Scaled(16), Scaled(64)
for name in (
    *("near_misses", "causal_self_attention_only", "non_causal_attention", "causal_lm_attention"),
    *("linear_memory_attention", "dropout_as_a_layer", "scaled_by_head_width", "always_causal_with_a_mask"),
):
    register("attention", globals()[name], module=__name__, name=name)
register(
    "attention",
    scaled_by_model_width,
    module=__name__,
    name="scaled_by_model_width",
    twin=scaled_by_head_width,
    fault=SCALE,
    cause="The scale is that of the model width, which it holds beside its number of heads.",
    expect="fail",
)
