"""The error that a right implementation may make in each element, as derived in `spec/accuracy.md`."""

import math
from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from attnspec.core.compare import Bounded
from attnspec.core.precision import EXP_ROUNDOFFS, precision_under
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Backward, Forward, Upstream

LARGEST_EXPONENT = 300.0  # past this a bound says nothing, and it must stay finite
UNRESOLVED_DRIFT = 2.0**-51  # a weight near 1 may drift this far, and float64 still give Δ = 0


class Expected:
    """The oracle's answers, each with its bound.

    `tied` promises that the visible scores of a row are equal and computed alike, so that their roundings
    to the dtype cancel.
    """

    def __init__(
        self,
        inputs: Inputs,
        conventions: Mapping[str, str],
        *,
        kept: Tensor | None = None,
        rows: Tensor | None = None,
        tied: bool = False,
    ) -> None:
        self.exact = Forward(inputs, conventions, kept, rows)
        self.inputs, self.tied = inputs, tied
        self.precision = precision_under(inputs.q.dtype, conventions)

    @cached_property
    def absolute_products(self) -> Tensor:
        return self.exact.q.abs() @ self.exact.k.abs().mT

    @cached_property
    def in_range(self) -> bool:
        """Whether every intermediate of any usual method fits the dtype, with room for a factor of log₂e."""
        f = self.exact
        if self.inputs.q.dtype != torch.float16:
            return True
        scores = self.absolute_products.amax() * max(1.0, abs(self.inputs.effective_scale))
        biases = 0.0 if f.bias is None else f.bias.abs().amax()
        unnormalised = (f.total * (f.weights @ f.v.abs())).amax()
        return bool(max(scores + biases, unnormalised) < self.precision.largest / 1.5)

    @cached_property
    def capped_error(self) -> Tensor:
        f, p, cap = self.exact, self.precision, self.inputs.softcap
        u, scale = p.u_sum if self.tied else p.u, abs(self.inputs.effective_scale)
        error = (2 * u + (f.q.shape[-1] + 2) * p.u_sum) * scale * self.absolute_products
        error.add_(f.products.abs(), alpha=2 * u)
        if not self.tied:  # a folded scale can push an operand into underflow
            operands = f.q.abs().sum(-1, keepdim=True) + f.k.abs().sum(-1)[..., None, :]
            error.add_(operands + 4, alpha=p.tiny * max(1.0, scale))
        if cap is None:
            return error
        steepest = 1 - torch.tanh((f.products.abs() - error).clamp(min=0) / cap) ** 2
        return error * steepest + 3 * u * f.capped.abs() + (8 * p.u_sum + p.tiny) * cap

    @cached_property
    def score_error(self) -> Tensor:
        """E in the derivation: zero at hidden keys."""
        f, u = self.exact, self.precision.u
        error = self.capped_error.add(f.shifted, alpha=-2 * u)
        if f.bias is not None:
            error.add_(3 * f.bias.abs() + f.capped.abs(), alpha=self.precision.u_sum if self.tied else u)
        return error.masked_fill_(f.hidden, 0.0)

    @cached_property
    def log_envelope(self) -> Tensor:
        """The logarithm of each weight, raised by its own score error. A sink is one more, after the keys."""
        f = self.exact
        keys = f.log_weights + self.score_error
        if self.inputs.sinks is None:
            return keys
        sink = f.sink - f.lse
        return torch.cat([keys, sink + 2 * self.precision.u * (f.sink.abs() - sink)], -1)

    @cached_property
    def ceilings(self) -> Tensor:
        """p·Z·exp(E): how high the score errors can raise each weight, and the sink's."""
        envelope = self.log_envelope.clamp(max=LARGEST_EXPONENT).exp_()
        return envelope.mul_(envelope.sum(-1, keepdim=True).clamp_(min=1)).clamp_(
            max=math.exp(LARGEST_EXPONENT)
        )

    @cached_property
    def weight_drift(self) -> Tensor:
        """Δ: how far the score errors can move each weight."""
        weights = self.exact.weights
        return (self.ceilings[..., : weights.shape[-1]] - weights).clamp_(min=0)

    @cached_property
    def sink_drift(self) -> Tensor | float:
        if self.inputs.sinks is None:
            return 0.0
        return (self.ceilings[..., -1:] - self.exact.sink_weight).clamp(min=0)

    def relative_error_given(self, lse_error: Tensor) -> Tensor:
        f, p = self.exact, self.precision
        roundings = 5 if f.survival is None else 7
        fixed = roundings * p.u + (3 * f.k.shape[2] + EXP_ROUNDOFFS) * p.u_sum
        return (lse_error.add(f.log_total, alpha=p.u) + fixed).clamp_(max=LARGEST_EXPONENT).expm1_()

    @cached_property
    def relative_error(self) -> Tensor:
        """κ: the roundings after the scores, which no normalisation cancels."""
        return self.relative_error_given(self.lse_rounding)

    @cached_property
    def lse_rounding(self) -> Tensor:
        return 4 * self.precision.u_sum * self.exact.lse.abs()

    def weight_error(self, drift: Tensor) -> Tensor:
        f = self.exact
        error = torch.addcmul(drift, self.relative_error, f.weights + drift)
        return error.add_(f.visible, alpha=2 * self.precision.tiny)

    @cached_property
    def forward_weight_error(self) -> Tensor:
        # Normalised weights are at most 1, and none can move more than all the others together.
        drift = self.weight_drift.clamp(max=1)
        others = drift.sum(-1, keepdim=True) + self.sink_drift - drift + UNRESOLVED_DRIFT
        return self.weight_error(torch.minimum(drift, others))

    def floor(self, terms: int) -> float:
        return 2 * self.precision.tiny + terms * self.precision.tiny_sum

    def bounded(self, value: Tensor, bound: Tensor, judged: Tensor | bool = True) -> Bounded:
        """Where a right result could overflow, nothing is judged."""
        return Bounded(value, bound).only((value.abs() + bound < self.precision.largest) & judged)

    @cached_property
    def output(self) -> Bounded:
        f = self.exact
        bound = f.dropped(self.forward_weight_error) @ f.v.abs() + self.floor(f.k.shape[2])
        return self.bounded(f.output, bound, f.has_keys)

    @cached_property
    def constant_output(self) -> Bounded:
        """The output when all of a head's values are equal: errors in the scores cannot move it."""
        f = self.exact
        underflow = 2 * self.precision.tiny * f.k.shape[2]
        spread = -self.precision.u * (f.weights * f.shifted).nansum(-1, keepdim=True)
        bound = (self.relative_error + spread + self.sink_drift + underflow) * f.v[:, :, :1].abs()
        return self.bounded(f.output, bound + self.floor(f.k.shape[2]), f.has_keys)

    @cached_property
    def weights(self) -> Bounded:
        return self.bounded(self.exact.weights, self.forward_weight_error, self.exact.has_keys)

    @cached_property
    def lse(self) -> Bounded:
        f = self.exact
        rounded = 2 * self.precision.u * (f.lse.abs() + f.peak.abs() + f.log_total)
        moved = self.log_envelope.logsumexp(-1, keepdim=True).clamp(min=0)  # by the score errors
        return self.bounded(f.lse, moved + self.relative_error + rounded, f.has_keys)

    def gradients(self, upstream: Upstream) -> dict[str, Bounded]:
        f, b, p, inputs = self.exact, Backward(self.exact, upstream), self.precision, self.inputs
        batch, heads, queries, keys = inputs.scores_shape
        group, scale = heads // f.kv_heads, abs(inputs.effective_scale)
        # A backward pass may recompute its weights, which then need not sum to one.
        weight_error = self.weight_error(self.weight_drift)
        envelope = f.weights + weight_error

        flow = b.d_output.abs()
        terms = f.dropped(flow @ f.v.abs().mT)
        if upstream.weights is not None:
            terms = terms + upstream.weights.abs()
        size = b.d_weights.abs()
        d_weights_error = (3 * p.u + f.v.shape[-1] * p.u_sum) * terms
        mean_error = weight_error * size + envelope * (d_weights_error + self.relative_error * terms)
        mean_error = mean_error.sum(-1, keepdim=True)
        row_size = b.mean.abs() + b.d_lse.abs()
        row_error = mean_error + 3 * p.u * row_size
        error = weight_error * b.surplus.abs() + envelope * (d_weights_error + 3 * p.u * size + row_error)
        # Differentiating through the subtracted maximum leaves a row's rounding noise on that one key.
        noise = (envelope * size).sum(-1, keepdim=True) + row_size
        least_peak = (f.shifted - self.score_error).amax(-1, keepdim=True)
        may_be_peak = f.shifted + self.score_error >= least_peak
        error += noise * (4 * p.u * may_be_peak.double() + 4 * p.u_sum)
        error += p.tiny * (2 + f.v.abs().sum(-1)[..., None, :])
        error.masked_fill_(f.hidden, 0.0)

        def summed(error: Tensor, exact: Tensor, roundings: int, count: int) -> Tensor:
            """Each term's error, grown by its share of the rounding of a sum of `count` terms."""
            return error + (roundings * p.u + count * p.u_sum) * (exact.abs() + error)

        bounds = {}
        if inputs.bias is not None:
            count = b.d_scores.numel() // inputs.bias.numel()
            bounds["bias"] = summed(error, b.d_scores, 3, count).sum_to_size(inputs.bias.shape)
        if inputs.sinks is not None:
            drift = self.sink_drift + self.relative_error * (f.sink_weight + self.sink_drift) + p.tiny
            each_row = drift * row_size + (f.sink_weight + drift) * row_error + 4 * p.u * noise + p.tiny
            bounds["sinks"] = summed(each_row, f.sink_weight * row_size, 3, batch * queries).sum((0, 2, 3))
        if b.slope is not None and inputs.softcap is not None:
            tanh_error = self.capped_error / inputs.softcap
            slope_error = tanh_error * (2 + tanh_error) + 3 * p.u
            error = error * (b.slope + slope_error) + b.d_scores.abs() * slope_error
            error.add_(f.visible, alpha=2 * p.tiny)
        error = scale * summed(error, b.d_products, 5 + group, keys + queries * group)
        error.add_(f.visible, alpha=p.tiny)
        underflow = p.tiny * max(1.0, scale) * (b.d_products.abs() + 1 / keys)
        bounds["q"] = error @ f.k.abs() + underflow.sum(-1, keepdim=True)
        bounds["k"] = f.summed_over_group(error.mT @ f.q.abs() + underflow.sum(-2)[..., None])
        passed_back = f.dropped(summed(weight_error, f.weights, 2 + group, queries * group))
        bounds["v"] = f.summed_over_group(passed_back.mT @ flow) + queries * group * p.tiny
        floor = self.floor(keys + queries) * max(1.0, scale) * group
        return {name: self.bounded(b.gradients[name], bound + floor) for name, bound in bounds.items()}

    def adjoint_error(self) -> float:
        """How far the weights of a backward pass may stray, relatively, from tied forward ones.

        A saved log-sum-exp may be rounded, but only while it still resolves the weights.
        """
        _, heads, queries, _ = self.inputs.scores_shape
        p, group = self.precision, heads // self.exact.kv_heads
        each_pass = self.relative_error_given(self.lse_rounding.clamp(max=1 / 8)).amax()
        return float(2 * each_pass + (2 + group) * p.u + queries * group * p.u_sum)

    def adjoint_floor(self, flow: Tensor) -> float:
        """What underflow may cost either side of ⟨dv, v⟩ = ⟨flow, output⟩, for one channel."""
        _, heads, queries, keys = self.inputs.scores_shape
        sizes = (1 + float(flow.abs().amax())) * (1 + float(self.exact.v.abs().amax()))
        return 4 * self.precision.tiny * heads * queries * keys * sizes

    @cached_property
    def last_score(self) -> Bounded:
        """The last key's score, read as a log ratio of weights, when q and k are zeros and powers of two."""
        f, p = self.exact, self.precision
        score = f.products[..., -1:]
        underflow = 4 * p.tiny / f.weights[..., -1:]
        bound = 4 * (p.u + p.u_sum) * score.abs() - 2 * (-self.relative_error - underflow).log1p()
        return Bounded(score, bound).only(f.visible[..., -1:] & f.visible[..., :1])
