"""Faults in addressing: strides, tile tails, size thresholds and heads."""

import math

import torch
from torch.nn.functional import pad

from gallery.attention import HAZARD, HEADS, STRIDES, TAILS, fault
from gallery.attention.correct import eager, flash, half_only, online, paged, sdpa, split_kv


def as_if_packed(x):
    """What a kernel reads when it ignores strides. Reads past the storage wrap around."""
    stored = x.untyped_storage().nbytes() // x.element_size()
    index = (x.storage_offset() + torch.arange(x.numel())) % stored
    return misread(x, x.detach().as_strided((stored,), (1,), 0)[index].view(x.shape))


def misread(x, seen):
    """The values `seen`, with gradients that still flow to `x`."""
    return seen.detach() + (x - x.detach())


@fault(STRIDES, sdpa)
class q_assumed_packed:
    """The strides of q are ignored."""

    def prepare(self):
        self.q = as_if_packed(self.q)


@fault(STRIDES, sdpa)
class v_channels_assumed_adjacent:
    """The values' channels are assumed to lie next to each other."""

    def prepare(self):
        self.v = self.v if self.v.stride(-1) == 1 else as_if_packed(self.v)


@fault(STRIDES, sdpa)
class k_offset_ignored:
    """k is read from the start of its storage."""

    def prepare(self):
        self.k = misread(self.k, self.k.detach().as_strided(self.k.shape, self.k.stride(), 0))


@fault(STRIDES, sdpa)
class expanded_k_assumed_packed:
    """A stride of zero in k is replaced by the packed one."""

    def prepare(self):
        self.k = as_if_packed(self.k) if 0 in self.k.stride() else self.k


@fault(STRIDES, sdpa)
class mask_assumed_packed:
    """The strides of the mask are ignored."""

    def prepare(self):
        if self.mask is not None and not self.mask.is_contiguous():
            in_memory = sorted(range(self.mask.ndim), key=self.mask.stride, reverse=True)
            self.mask = self.mask.permute(in_memory).reshape(self.mask.shape)


@fault(STRIDES, sdpa)
class upstream_assumed_packed:
    """The backward pass ignores the strides of the upstream gradient."""

    def finish(self, output):
        output = super().finish(output)
        if output.requires_grad:
            output.register_hook(as_if_packed)
        return output


@fault(STRIDES, sdpa)
class mask_of_first_head:
    """Every head uses the first head's mask."""

    def prepare(self):
        self.mask = None if self.mask is None else self.mask.expand(self.shape)[:, :1]


@fault(STRIDES, sdpa)
class bias_indexed_by_head:
    """A bias of shape (B, 1, L, S) is indexed by head as well as by sample."""

    def prepare(self):
        if self.bias is not None and self.bias.ndim == 4 and self.bias.shape[1] == 1:
            self.bias = self.bias[torch.arange(self.B * self.H).view(self.B, self.H) % len(self.bias), 0]


@fault(STRIDES, sdpa)
class key_mask_on_first_row:
    """A mask with one row for all queries reaches only the first."""

    def prepare(self):
        if self.mask is not None and self.mask.shape[-2:-1] == (1,):
            self.mask = self.mask | (self.i > 0)


@fault(TAILS, online)
class filler_in_the_sum:
    """The filler lanes of a last tile after the first count as scores of zero."""

    def tiles(self):
        *tiles, (scores, thinning, values) = super().tiles()
        filler = (0, -self.S % self.tile if tiles else 0)
        return [*tiles, (pad(scores, filler), pad(thinning, filler), pad(values, (0, 0, *filler)))]


@fault(TAILS, online)
class tail_tile_dropped:
    """The number of tiles is rounded down."""

    def tiles(self):
        return super().tiles()[: max(self.S // self.tile, 1)]


@fault(TAILS, flash)
class lone_last_key_dropped:
    """A last tile that holds one key is skipped."""

    def tiles(self):
        return super().tiles()[: max(math.ceil((self.S - 1) / self.tile), 1)]


@fault(TAILS, online)
class last_key_of_full_tile:
    """The last key is lost when the keys fill their tiles exactly."""

    def length_rule(self):
        return super().length_rule() & (self.j < self.S - (self.S % self.tile == 0))


@fault(TAILS, flash)
class query_tail_unwritten:
    """Queries past the last whole tile are left at zero."""

    def finish(self, output):
        return super().finish(output * (self.i < (self.L // self.tile * self.tile or self.L)))


@fault(TAILS, flash)
class decode_loses_sample:
    """With one query and over 1,024 keys, every sample reads the first one's values."""

    def prepare(self):
        self.v = self.v[:1].expand_as(self.v) if self.L == 1 and self.S > 1024 else self.v


@fault(TAILS, paged)
class decode_loses_group:
    """With one query and 4,096 keys or more, grouped heads are mapped in a cycle."""

    def spread(self, x):
        return x.repeat(1, self.H // self.Hkv, 1, 1) if self.L == 1 and self.S >= 4096 else super().spread(x)


@fault(TAILS, split_kv)
class splits_capped:
    """Only the first 128 splits are merged."""

    def shares(self, tops, totals, top):
        return super().shares(tops, totals, top) * (torch.arange(tops.shape[-1]) < 128)


@fault(TAILS, sdpa)
class channels_past_128:
    """Channels past 128 are left out of the scores."""

    def queries(self):
        return super().queries() * (torch.arange(self.D) < 128)


@fault(TAILS, flash)
class width_tail_dropped:
    """Widths above 64 are rounded down to a multiple of 32."""

    def queries(self):
        return super().queries() * (torch.arange(self.D) < max(self.D // 32 * 32, 64))


@fault(TAILS, half_only)
class output_not_rescaled:
    """The running output is not rescaled when the maximum grows."""

    def grow_output(self, output, decay, part):
        return output + part


@fault(HAZARD, sdpa)
class raises_past_a_tile:
    """It raises when a mask meets more than 32 keys that do not fill their tiles."""

    def prepare(self):
        if self.mask is not None and self.S > 32 and self.S % 32:
            raise RuntimeError("the mask does not match the padded keys")


@fault(HEADS, sdpa)
class groups_in_a_cycle:
    """Key and value heads are mapped 0, 1, 0, 1, where torch's signature says 0, 0, 1, 1."""

    def spread(self, x):
        return x.repeat(1, self.H // self.Hkv, 1, 1)


@fault(HEADS, eager)
class values_grouped_differently:
    """Keys are grouped in blocks, and values in a cycle."""

    def values(self):
        return self.v.to(self.precision()).repeat(1, self.H // self.Hkv, 1, 1)


@fault(HEADS, flash)
class heads_merged_by_view:
    """The output is reshaped to (B, L, H, D) instead of being transposed."""

    def finish(self, output):
        return super().finish(output).reshape(self.B, self.L, self.H, -1).transpose(1, 2)


@fault(HEADS, sdpa)
class output_has_query_width:
    """The output is cut or padded to the width of q."""

    def finish(self, output):
        return super().finish(pad(output, (0, self.D - output.shape[-1])))


@fault(HEADS, sdpa)
class output_left_in_float32:
    """Half inputs give a float32 output."""

    def finish(self, output):
        return output


@fault(HEADS, eager)
class sinks_by_kv_head:
    """All heads of a group use the sink of its first."""

    def prepare(self):
        group = self.H // self.Hkv
        self.sinks = None if self.sinks is None else self.sinks[::group].repeat_interleave(group)


@fault(HEADS, eager)
class weights_averaged_over_heads:
    """Each head returns the mean of all heads' weights."""

    def returned_weights(self):
        return super().returned_weights().mean(1, keepdim=True).expand(self.shape)


@fault(HEADS, sdpa)
class softmax_over_queries:
    """Square scores are normalised along the queries."""

    def softmax(self, scores):
        weights, lse = super().softmax(scores.mT if self.L == self.S else scores)
        return weights.mT if self.L == self.S else weights, lse
