"""Faults in what a mask means, and in how exactly it hides."""

import itertools
import math

import torch

from gallery.attention import EMPTY, HAZARD, INEXACT, MASK, fault
from gallery.attention.correct import eager, flash, online, sdpa, split_kv


@fault(MASK, sdpa)
class polarity_flipped:
    """True hides a key, where torch's signature says that it keeps it."""

    def prepare(self):
        self.mask = None if self.mask is None else ~self.mask


@fault(MASK, sdpa)
class bool_mask_added:
    """A boolean mask is added to the scores as 1 and 0."""

    def prepare(self):
        if self.mask is not None:
            self.mask, self.bias = None, self.mask.to(self.dtype)


@fault(MASK, sdpa)
class bias_read_as_bool:
    """Any non-zero bias hides its key."""

    def prepare(self):
        if self.bias is not None:
            self.mask, self.bias = self.bias == 0, None


@fault(MASK, eager)
class bias_scaled:
    """The bias is multiplied by the scale."""

    def add_bias(self, scores):
        return scores + super().add_bias(torch.zeros_like(scores)) * abs(self.factor())


@fault(MASK, sdpa)
class square_mask_transposed:
    """A square mask is read with queries and keys swapped."""

    def prepare(self):
        if self.mask is not None and self.mask.shape[-2:] == (self.S, self.S) and self.L == self.S:
            self.mask = self.mask.mT


@fault(MASK, eager)
class positive_bias_clamped:
    """A bias is taken for a mask, and so never above zero."""

    def prepare(self):
        self.bias = None if self.bias is None else self.bias.clamp(max=0)


@fault(MASK, eager)
class mask_or_padding:
    """A key is visible if either the mask or the padding admits it."""

    def prepare(self):
        if self.mask is not None and self.padding is not None:
            self.mask, self.padding = self.mask | self.padding[:, None, None], None


@fault(MASK, sdpa)
class low_bias_hides:
    """A finite bias below -1e4 is treated as -inf."""

    def prepare(self):
        self.bias = None if self.bias is None else self.bias.masked_fill(self.bias < -1e4, -math.inf)


@fault(INEXACT, eager)
class minus_ten_thousand:
    """Hidden scores are lowered by 10,000 instead of being set to -inf."""

    def hide(self, scores):
        return scores - 1e4 * ~self.visible()


@fault(INEXACT, online)
class hidden_scores_finite:
    """Hidden scores are set to -50,000, which real scores can be below."""

    def hide(self, scores):
        return scores.masked_fill(~self.visible(), -5e4)


@fault(INEXACT, flash)
class cap_after_mask:
    """The cap is applied after the mask, which turns -inf into -cap."""

    def scores(self):
        return self.cap(self.hide(self.product()))


@fault(INEXACT, eager)
class cap_after_bias:
    """The cap squeezes the bias too."""

    def scores(self):
        return self.hide(self.cap(self.add_bias(self.product())))


@fault(INEXACT, sdpa)
class mask_after_softmax:
    """Hidden weights are zeroed after the softmax, and the rest no longer sum to one."""

    def softmax(self, scores):
        weights, lse = super().softmax(self.add_bias(self.product()))
        return weights * self.visible(), lse


@fault(INEXACT, sdpa)
class maximum_over_hidden_keys:
    """The row maximum includes hidden keys, so a large one underflows the rest."""

    def shift(self, top):
        return super().shift(top.maximum(self.product().amax(-1, keepdim=True)))


@fault(INEXACT, online)
class exponent_clamped:
    """The exponent is clamped at -20, so a hidden key keeps a weight of 2e-9."""

    def exp(self, x):
        return x.clamp(min=-20).exp()


@fault(EMPTY, online)
class hidden_first_tile:
    """A row whose keys all lie past the first tile is NaN, as after -inf minus -inf."""

    def finish(self, output):
        visible = self.visible()
        late = visible.any(-1, keepdim=True) & ~visible[..., : self.tile].any(-1, keepdim=True)
        return super().finish(output.masked_fill(late, math.nan) if self.sinks is None else output)


@fault(EMPTY, split_kv)
class empty_split_divides_by_zero:
    """A split with no visible key divides 0 by 0 and poisons the merge."""

    def divisor(self, total):
        return total if total.shape[-1] > 1 else super().divisor(total)


@fault(EMPTY, online)
class stops_at_hidden_tile:
    """The sweep ends at the first tile that nobody sees, though later ones are visible."""

    def tiles(self):
        first, *rest = super().tiles()
        return [first, *itertools.takewhile(lambda tile: tile[0].isfinite().any(), rest)]


@fault(EMPTY, split_kv)
class empty_split_counts:
    """A split with no visible key takes part in the merge with a score of zero."""

    def shares(self, tops, totals, top):
        return super().shares(self.shift(tops).minimum(self.shift(top)), self.divisor(totals), top)


@fault(EMPTY, sdpa)
class empty_row_poisons_head:
    """One row with no key turns all rows of its head into NaN."""

    def finish(self, output):
        poisoned = (~self.visible().any(-1, keepdim=True)).any(-2, keepdim=True)
        return super().finish(output.masked_fill(poisoned, math.nan))


@fault(HAZARD, sdpa)
class empty_row_is_nan:
    """A row with no visible key is NaN."""

    def finish(self, output):
        return super().finish(output.masked_fill(~self.visible().any(-1, keepdim=True), math.nan))


@fault(HAZARD, sdpa)
class empty_row_leaks:
    """A row with no visible key returns the mean of the hidden values."""

    def finish(self, output):
        mean = self.values().mean(-2, keepdim=True)
        return super().finish(output.where(self.visible().any(-1, keepdim=True), mean))
