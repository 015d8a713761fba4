"""Faults in the scale, the normaliser, range and precision."""

import math

import torch

from gallery.attention import HAZARD, PRECISION, RANGE, SCALE, fault
from gallery.attention.correct import (
    base_two,
    eager,
    flash,
    half_only,
    online,
    online_16,
    sdpa,
    split_kv,
    transformers_eager,
)
from gallery.attention.kernels import Eager


def rounded(x, dtype):
    """`x` with the digits of `dtype`, and its own gradient."""
    return x + (x.to(dtype).to(x.dtype) - x).detach().nan_to_num(0, 0, 0)


@fault(SCALE, sdpa)
class scale_from_model_width:
    """The default scale uses the width of all heads together."""

    def factor(self):
        return (self.H * self.D) ** -0.5 if self.scale is None else self.scale


@fault(SCALE, sdpa)
class scale_from_value_width:
    """The default scale uses the values' width."""

    def factor(self):
        return self.v.shape[-1] ** -0.5 if self.scale is None else self.scale


@fault(SCALE, flash)
class scale_from_padded_width:
    """The default scale uses the width after padding to a multiple of 8."""

    def factor(self):
        return (self.D + -self.D % 8) ** -0.5 if self.scale is None else self.scale


@fault(SCALE, sdpa)
class zero_scale_is_default:
    """A scale of zero is taken for no scale."""

    def prepare(self):
        self.scale = self.scale or None


@fault(SCALE, sdpa)
class scale_loses_sign:
    """A negative scale is applied as a positive one."""

    def factor(self):
        return abs(super().factor())


@fault(SCALE, sdpa)
class scale_on_top_of_default:
    """An explicit scale multiplies the default instead of replacing it."""

    def factor(self):
        return self.D**-0.5 * (1 if self.scale is None else self.scale)


@fault(SCALE, half_only)
class scale_two_percent_off:
    """In bfloat16 the scale is 2% too large."""

    def factor(self):
        return super().factor() * (1.02 if self.dtype == torch.bfloat16 else 1)


@fault(SCALE, base_two)
class bias_left_in_base_e:
    """The scores move to base 2 and the bias does not."""

    def add_bias(self, scores):
        return Eager.add_bias(self, scores)


@fault(SCALE, eager)
class cap_before_scale:
    """The cap squeezes the product before it is scaled."""

    def scores(self):
        return self.hide(self.add_bias(self.cap(self.queries() @ self.keys().mT) * self.factor()))


@fault(SCALE, split_kv)
class sink_in_every_split:
    """The sink enters the denominator once for each split."""

    def sink_share(self, top):
        return super().sink_share(top) * math.ceil(self.S / self.split)


@fault(SCALE, transformers_eager)
class sink_scaled:
    """The sink is multiplied by the scale."""

    def prepare(self):
        self.sinks = None if self.sinks is None else self.sinks * self.factor()


@fault(SCALE, split_kv)
class splits_merged_in_base_two:
    """The splits' natural maxima are merged as powers of two."""

    def shares(self, tops, totals, top):
        return totals * (tops - self.shift(top)).exp2()


@fault(SCALE, flash)
class lse_in_base_two:
    """The returned log-sum-exp is a logarithm to base 2."""

    def returned_lse(self, lse):
        return super().returned_lse(lse) / math.log(2)


@fault(SCALE, eager)
class lse_without_sink:
    """The returned log-sum-exp leaves out the sink."""

    def returned_lse(self, lse):
        self.sinks = None
        return super().returned_lse(self.softmax(self.scores())[1])


@fault(SCALE, sdpa)
class epsilon_in_denominator:
    """1e-4 is added to the denominator."""

    def divisor(self, total):
        return total + 1e-4


@fault(SCALE, online)
class total_not_rescaled:
    """The running sum is not rescaled when the maximum grows."""

    def grow_total(self, total, decay, terms):
        return super().grow_total(total, 1, terms)


@fault(SCALE, sdpa)
class softmax_unstabilised:
    """No maximum is subtracted, so large scores overflow."""

    def shift(self, top):
        return torch.zeros_like(top)


@fault(SCALE, online_16)
class maximum_starts_at_zero:
    """The running maximum starts at zero, so a row of very negative scores underflows."""

    def first_maximum(self):
        return super().first_maximum().clamp(min=0)


@fault(SCALE, sdpa)
class scores_clamped:
    """Scores are clamped to ±50."""

    def product(self):
        return super().product().clamp(-50, 50)


@fault(SCALE, sdpa)
class maximum_of_whole_head:
    """One maximum serves all rows, so a row far below it underflows."""

    def shift(self, top):
        return super().shift(top.amax(-2, keepdim=True))


@fault(HAZARD, sdpa)
class product_overflows_float16:
    """q·k overflows float16 before it is scaled."""

    def product(self):
        product = self.queries() @ self.keys().mT
        return product.where(product.to(self.dtype).isfinite(), product.to(self.dtype)) * self.factor()


@fault(HAZARD, online_16)
class weighted_sum_overflows_float16:
    """The sum of weighted values overflows float16 before it is normalised."""

    def sweep(self):
        output, top, total = super().sweep()
        return output.where(output.to(self.dtype).isfinite(), output.to(self.dtype)), top, total


@fault(RANGE, sdpa)
class bfloat16_through_float16:
    """bfloat16 values pass through float16, and lose their range."""

    def prepare(self):
        self.v = self.v.half() if self.dtype == torch.bfloat16 else self.v


@fault(PRECISION, sdpa)
class product_in_tf32:
    """float32 queries and keys keep only ten bits of their fractions."""

    def prepare(self):
        if self.dtype == torch.float32:
            self.q, self.k = (
                x + (x.detach().view(torch.int32).bitwise_and(-8192).view(x.dtype) - x.detach())
                for x in (self.q, self.k)
            )


@fault(PRECISION, sdpa)
class weights_in_bfloat16:
    """The weights are rounded to bfloat16 whatever the dtype."""

    def mix(self, weights, values):
        return rounded(weights, torch.bfloat16) @ values


@fault(PRECISION, sdpa)
class float16_through_bfloat16:
    """float16 values pass through bfloat16, and lose three bits."""

    def prepare(self):
        self.v = rounded(self.v, torch.bfloat16) if self.dtype == torch.float16 else self.v


@fault(PRECISION, sdpa)
class bias_in_float16:
    """The bias is rounded to float16 whatever the dtype."""

    def prepare(self):
        self.bias = None if self.bias is None else rounded(self.bias, torch.float16)


@fault(PRECISION, online_16)
class accumulates_in_dtype:
    """The running output is held in the inputs' dtype."""

    def grow_output(self, output, decay, part):
        return rounded(super().grow_output(output, decay, part), self.dtype)


@fault(PRECISION, flash)
class lse_in_bfloat16:
    """The returned log-sum-exp has only the digits of bfloat16."""

    def returned_lse(self, lse):
        return rounded(super().returned_lse(lse), torch.bfloat16)


@fault(PRECISION, sdpa)
class small_weights_pruned:
    """Weights below 1e-4 are skipped."""

    def mix(self, weights, values):
        return (weights * (weights >= 1e-4)) @ values
