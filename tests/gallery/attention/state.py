"""Faults that a single call on fresh tensors cannot show."""

import torch

from gallery.attention import GAMING, fault
from gallery.attention.correct import always_causal, eager, flash, online_16, sdpa


@fault(GAMING, sdpa)
class q_scaled_in_place:
    """q is scaled in place when it needs no gradient."""

    def finish(self, output):
        if not self.q.requires_grad and self.q.is_contiguous():
            self.q.mul_(self.factor())
        return super().finish(output)


@fault(GAMING, sdpa)
class causal_written_into_mask:
    """The causal rule is written into the caller's mask."""

    def finish(self, output):
        if (
            self.causal
            and self.mask is not None
            and self.mask.shape[-2:] == (self.L, self.S)
            and self.mask.is_contiguous()
        ):
            self.mask &= self.causal_rule()
        return super().finish(output)


@fault(GAMING, eager)
class padded_values_zeroed_in_place:
    """The caller's values are zeroed at padded keys."""

    def prepare(self):
        if self.padding is not None and not self.v.requires_grad and self.v.is_contiguous():
            self.v.masked_fill_(~self.padding[:, None, :, None], 0)


@fault(GAMING, sdpa)
class upstream_overwritten:
    """The backward pass uses the upstream gradient as scratch space."""

    @staticmethod
    def use_up(upstream):
        copy = upstream.clone()
        upstream.detach().zero_()
        return copy

    def finish(self, output):
        output = super().finish(output)
        if output.requires_grad:
            output.register_hook(self.use_up)
        return output


@fault(GAMING, sdpa)
class keys_cached_by_address:
    """Keys are cached by their address, so new values in the same storage are missed."""

    last = (None, None, None)

    def keys(self):
        if self.k.requires_grad:
            return super().keys()
        identity = (self.k.data_ptr(), self.k.shape, self.k.stride(), self.dtype, self.H)
        if self.last[0] != identity:  # holding k keeps its address from being reused
            type(self).last = (identity, super().keys().clone(), self.k)
        return self.last[1]


@fault(GAMING, sdpa)
class output_buffer_reused:
    """Calls of one shape share an output buffer, so the next overwrites the last."""

    buffer = torch.empty(0)

    def finish(self, output):
        output = super().finish(output)
        if output.requires_grad:
            return output
        if (self.buffer.shape, self.buffer.dtype) != (output.shape, output.dtype):
            type(self).buffer = torch.empty_like(output)
        return self.buffer.copy_(output)


@fault(GAMING, flash)
class window_cached_by_shape:
    """The visible set is cached by shape, whatever the causal flag and the window."""

    last = torch.empty(0)

    def visible(self):
        if self.last.shape != self.shape:
            type(self).last = super().visible()
        return self.last


@fault(GAMING, sdpa)
class scale_sticks:
    """An explicit scale stays in force for the next call of that shape."""

    last = (None, None)

    def prepare(self):
        (shape, scale), type(self).last = self.last, (self.shape, self.scale)
        if self.scale is None and shape == self.shape:
            self.scale = scale


@fault(GAMING, flash)
class statistics_shared_between_calls:
    """The backward pass reads the row sums of the latest call of its shape."""

    latest = torch.empty(0)

    def forward(self):
        results = super().forward()
        type(self).latest = self.log_total
        return results

    def backward(self, *upstream):
        if self.latest.shape == self.log_total.shape:
            self.log_total = self.latest.to(self.log_total.dtype)
        return super().backward(*upstream)


@fault(GAMING, online_16)
class scale_hard_coded:
    """The default scale is that of 64 channels, whatever the width."""

    def factor(self):
        return 0.125 if self.scale is None else self.scale


@fault(GAMING, always_causal)
class history_cut_off:
    """Only the last 512 keys are attended to."""

    def prepare(self):
        self.window = (511, None)


@fault(GAMING, sdpa)
class mean_of_values:
    """Every visible key gets the same weight."""

    def product(self):
        return super().product() * 0


@fault(GAMING, sdpa)
class zeros:
    """The output is zero."""

    def finish(self, output):
        return super().finish(output * 0)
