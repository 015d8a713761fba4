"""Options that one path loses, and faults in dropout."""

import math

import torch

from gallery.attention import DROPOUT, LOST, fault
from gallery.attention.correct import eager, flash, online, sdpa


@fault(LOST, sdpa)
class causal_lost_with_dropout:
    """The dropout path is never causal."""

    def prepare(self):
        self.causal = self.causal and not self.dropout


@fault(LOST, eager)
class causal_lost_with_weights:
    """The path that returns weights is never causal."""

    def prepare(self):
        self.causal = self.causal and not self.return_weights


@fault(LOST, eager)
class causal_lost_with_mask:
    """A mask replaces the causal rule instead of joining it."""

    def prepare(self):
        self.causal = self.causal and self.mask is None


@fault(LOST, eager)
class causal_lost_with_full_mask:
    """A mask that hides nothing takes a fast path that is never causal."""

    def prepare(self):
        self.causal = self.causal and not (self.mask is not None and self.mask.all())


@fault(LOST, flash)
class softcap_ignored:
    """The cap is accepted and never applied."""

    def prepare(self):
        self.softcap = None


@fault(LOST, flash)
class softcap_lost_with_window:
    """The windowed path has no cap."""

    def prepare(self):
        self.softcap = self.softcap if self.window == (None, None) else None


@fault(LOST, sdpa)
class scale_lost_with_groups:
    """The path for grouped heads uses the default scale."""

    def prepare(self):
        self.scale = self.scale if self.Hkv == self.H else None


@fault(LOST, sdpa)
class bias_lost_without_grad:
    """The inference path keeps only the -inf entries of a bias."""

    def add_bias(self, scores):
        return super().add_bias(scores) if torch.is_grad_enabled() else scores


@fault(LOST, sdpa)
class scale_lost_with_grad:
    """The training path uses the default scale."""

    def prepare(self):
        self.scale = None if self.q.requires_grad else self.scale


@fault(LOST, flash)
class window_lost_when_decoding:
    """The path for one query ignores the window."""

    def prepare(self):
        self.window = (None, None) if self.L == 1 else self.window


@fault(LOST, eager)
class sinks_lost_in_bfloat16:
    """The bfloat16 path has no sinks."""

    def prepare(self):
        self.sinks = None if self.dtype == torch.bfloat16 else self.sinks


@fault(LOST, eager)
class lengths_lost_with_bias:
    """The path with a bias ignores the lengths of the keys."""

    def prepare(self):
        self.key_lengths = self.key_lengths if self.bias is None else None


@fault(LOST, eager)
class weights_before_mask:
    """The returned weights come from the scores before they are masked."""

    def returned_weights(self):
        return self.softmax(self.add_bias(self.cap(self.product())))[0].to(self.dtype)


@fault(LOST, eager)
class dropout_in_eval:
    """Dropout stays on outside training."""

    def prepare(self):
        self.training = True


@fault(LOST, flash)
class dropout_lost_with_causal:
    """The causal path drops nothing."""

    def prepare(self):
        self.dropout = 0.0 if self.causal else self.dropout


@fault(DROPOUT, sdpa)
class dropout_not_rescaled:
    """The weights that survive are not scaled up."""

    def boost(self):
        return 1


@fault(DROPOUT, sdpa)
class dropout_rate_inverted:
    """The rate is taken for the chance of keeping a weight."""

    def kept(self):
        return ~super().kept()


@fault(DROPOUT, sdpa)
class dropout_rate_a_fifth_high:
    """A fifth more weights are dropped than asked for."""

    def kept(self):
        return torch.rand(self.shape) >= 1.2 * self.dropout


@fault(DROPOUT, sdpa)
class dropout_shared_by_samples:
    """All samples drop the same weights."""

    def kept(self):
        return super().kept()[:1]


@fault(DROPOUT, sdpa)
class dropout_shared_by_heads:
    """All heads drop the same weights, where torch's signature promises otherwise."""

    def kept(self):
        return super().kept()[:, :1]


@fault(DROPOUT, sdpa)
class dropout_shared_by_queries:
    """All queries drop the same keys."""

    def kept(self):
        return super().kept()[:, :, :1]


@fault(DROPOUT, sdpa)
class dropout_of_whole_rows:
    """A query loses all of its keys or none."""

    def kept(self):
        return super().kept()[..., :1]


@fault(DROPOUT, online)
class dropout_repeats_each_tile:
    """The generator restarts on each tile of keys."""

    def kept(self):
        return super().kept()[..., self.j % self.tile]


@fault(DROPOUT, sdpa)
class dropout_frozen:
    """Every call drops the same weights."""

    def kept(self):
        return torch.rand(self.shape, generator=torch.Generator().manual_seed(0)) >= self.dropout


@fault(DROPOUT, sdpa)
class dropout_before_softmax:
    """Dropped keys leave the denominator too."""

    def attend(self):
        weights, lse = self.softmax(self.scores().masked_fill(self.thinning() == 0, -math.inf))
        return self.mix(weights, self.values()), lse
