"""Right kernels in small steps. An instance is one call, on (B, H, L, D) tensors."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


def per_sample(lengths, full):
    return full if lengths is None else lengths.view(-1, 1, 1, 1)


@dataclass(eq=False)
class Eager:
    """The whole matrix of scores, and one softmax."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None  # True is visible
    bias: Tensor | None = None
    padding: Tensor | None = None  # (B, S); True is a real key
    causal: bool = False
    offset: int | None = None  # None is the bottom right corner
    window: tuple = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    query_lengths: Tensor | None = None
    key_lengths: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    dropout: float = 0.0
    training: bool = True
    return_weights: bool = False
    return_lse: bool = False

    def __post_init__(self):
        self.B, self.H, self.L, self.D = self.q.shape
        batch, self.Hkv, self.S, _ = self.k.shape
        if batch != self.B or self.H % self.Hkv or self.v.shape[:3] != self.k.shape[:3]:
            raise ValueError("q, k and v do not fit together")
        self.shape, self.dtype = (self.B, self.H, self.L, self.S), self.q.dtype
        self.i = torch.arange(self.L, device=self.q.device)[:, None]
        self.j = torch.arange(self.S, device=self.q.device)
        self.prepare()

    def prepare(self):
        """Look at the arguments before any arithmetic."""

    def run(self):
        """The output, then the weights and the log-sum-exp if they were asked for."""
        output, lse = self.attend()
        weights = [self.returned_weights()] if self.return_weights else []
        return self.finish(output), *weights, *([self.returned_lse(lse)] if self.return_lse else [])

    def finish(self, output):
        return output.to(self.dtype)

    def returned_weights(self):
        return self.softmax(self.scores())[0].to(self.dtype)

    def returned_lse(self, lse):
        return lse.squeeze(-1)

    def precision(self):
        return torch.promote_types(self.dtype, torch.float32)

    def spread(self, x):
        return x.repeat_interleave(self.H // self.Hkv, 1)

    def queries(self):
        return self.q.to(self.precision())

    def keys(self):
        return self.spread(self.k.to(self.precision()))

    def values(self):
        return self.spread(self.v.to(self.precision()))

    def factor(self):
        return self.D**-0.5 if self.scale is None else self.scale

    def product(self):
        return self.queries() @ self.keys().mT * self.factor()

    def cap(self, scores):
        return self.softcap * torch.tanh(scores / self.softcap) if self.softcap else scores

    def add_bias(self, scores):
        return scores if self.bias is None else scores + self.bias.to(scores.dtype).expand(self.shape)

    def position(self):
        """The key at which each query stands."""
        if self.offset is not None:
            return self.i + self.offset
        return self.i + per_sample(self.key_lengths, self.S) - per_sample(self.query_lengths, self.L)

    def causal_rule(self):
        return self.j <= self.position()

    def left_rule(self, reach):
        return self.j >= self.position() - reach

    def right_rule(self, reach):
        return self.j <= self.position() + reach

    def length_rule(self):
        return (self.j < per_sample(self.key_lengths, self.S)) & (
            self.i < per_sample(self.query_lengths, self.L)
        )

    def visible(self):
        left, right = self.window
        visible = self.length_rule()
        if self.causal:
            visible = visible & self.causal_rule()
        if left is not None:
            visible = visible & self.left_rule(left)
        if right is not None:
            visible = visible & self.right_rule(right)
        if self.mask is not None:
            visible = visible & self.mask
        if self.padding is not None:
            visible = visible & self.padding[:, None, None]
        if self.bias is not None:  # the lowest finite number stands for -inf
            visible = visible & (
                self.bias > max(torch.finfo(self.dtype).min, torch.finfo(self.bias.dtype).min)
            )
        return visible.expand(self.shape)

    def hide(self, scores):
        return scores.masked_fill(~self.visible(), -math.inf)

    def scores(self):
        return self.hide(self.add_bias(self.cap(self.product())))

    def sink(self):
        """One more score for each row: (B, H, L, 1)."""
        sinks = self.q.new_full((self.H,), -math.inf) if self.sinks is None else self.sinks
        return sinks.to(self.precision()).view(-1, 1, 1).expand(*self.shape[:3], 1)

    def shift(self, top):
        """What to subtract before the exponential. A row that has seen no key has no maximum yet."""
        return top.detach().masked_fill(top == -math.inf, 0)

    def softmax(self, scores):
        """The weights and the log-sum-exp."""
        scores = torch.cat([scores, self.sink()], -1)
        top = scores.amax(-1, keepdim=True)
        terms = (scores - self.shift(top)).exp()
        total = self.divisor(terms.sum(-1, keepdim=True))
        return terms[..., :-1] / total, top.detach() + total.log()

    def divisor(self, total):
        return total.masked_fill(total == 0, 1)

    def kept(self):
        return torch.rand(self.shape, device=self.q.device) >= self.dropout

    def boost(self):
        return 1 / (1 - self.dropout)

    def thinning(self):
        """What dropout multiplies each weight by."""
        if self.dropout and self.training:
            return self.kept().to(self.precision()).expand(self.shape) * self.boost()
        return self.q.new_ones((), dtype=self.precision()).expand(self.shape)

    def mix(self, weights, values):
        return weights @ values

    def attend(self):
        weights, lse = self.softmax(self.scores())
        return self.mix(weights * self.thinning(), self.values()), lse


class Online(Eager):
    """One pass over tiles of keys, with a running maximum."""

    tile = 64

    def tiles(self):
        scores, thinning = self.scores().split(self.tile, -1), self.thinning().split(self.tile, -1)
        return list(zip(scores, thinning, self.values().split(self.tile, -2), strict=True))

    def exp(self, x):
        return x.exp()

    def grow_total(self, total, decay, terms):
        return total * decay + terms.sum(-1, keepdim=True)

    def grow_output(self, output, decay, part):
        return output * decay + part

    def first_maximum(self):
        return self.sink().detach()

    def sweep(self):
        """The unnormalised output, each row's maximum, and its sum."""
        top, output = self.first_maximum(), 0
        total = self.exp(self.sink() - self.shift(top))
        for scores, thinning, values in self.tiles():
            before, top = top, top.maximum(scores.detach().amax(-1, keepdim=True))
            shift = self.shift(top)
            decay, terms = self.exp(before - shift), self.exp(scores - shift)
            total = self.grow_total(total, decay, terms)
            output = self.grow_output(output, decay, self.mix(terms * thinning, values))
        return output, top, self.divisor(total)

    def attend(self):
        output, top, total = self.sweep()
        return output / total, top + total.log()


class SplitKV(Eager):
    """Splits of the keys are attended to on their own, and then merged."""

    split = 48

    def in_splits(self, x, filler):
        return pad(x, (0, -self.S % self.split), value=filler).unflatten(-1, (-1, self.split))

    def shares(self, tops, totals, top):
        """Each split's part of the denominator."""
        return totals * (tops - self.shift(top)).exp()

    def sink_share(self, top):
        return (self.sink() - self.shift(top)).exp()

    def attend(self):
        scores = self.in_splits(self.scores(), -math.inf)  # (B, H, L, splits, keys)
        tops = scores.detach().amax(-1)
        terms = (scores - self.shift(tops)[..., None]).exp()
        totals = terms.sum(-1)
        weights = terms / self.divisor(totals)[..., None] * self.in_splits(self.thinning(), 0)
        parts = torch.einsum("bhlns,bhdns->bhlnd", weights, self.in_splits(self.values().mT, 0))
        top = tops.amax(-1, keepdim=True).maximum(self.sink().detach())
        shares = self.shares(tops, totals, top)
        total = self.divisor(shares.sum(-1, keepdim=True) + self.sink_share(top))
        return (parts * (shares / total)[..., None]).sum(-2), top + total.log()


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, *leaves):
        ctx.kernel = kernel
        return kernel.forward()

    @staticmethod
    def backward(ctx, upstream, lse_upstream):
        return None, *ctx.kernel.backward(upstream, lse_upstream)


class Flash(Online):
    """A handwritten backward pass, which recomputes the weights from two numbers for each row."""

    drawn = None

    def thinning(self):
        if self.drawn is None:
            self.drawn = super().thinning()
        return self.drawn

    def attend(self):
        return Recompute.apply(self, self.q, self.k, self.v, self.bias, self.sinks)

    def forward(self):
        output, self.top, total = self.sweep()
        self.output, self.log_total = output / total, total.log()
        return self.output.clone(), self.top + self.log_total

    def recomputed(self, scores):
        # Added together, a large maximum would swallow the logarithm.
        return (scores - self.shift(self.top) - self.log_total).exp()

    def row_term(self, upstream, lse_upstream):
        return (upstream * self.output).sum(-1, keepdim=True) - lse_upstream

    def cap_slope(self):
        return 1 - torch.tanh(self.product() / self.softcap) ** 2 if self.softcap else 1

    def gather(self, gradient):
        """Sum over the query heads that share a key and value head."""
        return gradient.unflatten(1, (self.Hkv, -1)).sum(2)

    def bias_gradient(self, score_gradient):
        return score_gradient.sum_to_size(self.bias.shape)

    def backward(self, upstream, lse_upstream):
        weights, row = self.recomputed(self.scores()), self.row_term(upstream, lse_upstream)
        score_gradient = weights * (upstream @ self.values().mT * self.thinning() - row)
        product_gradient = score_gradient * self.cap_slope() * self.factor()
        return [
            product_gradient @ self.keys(),
            self.gather(product_gradient.mT @ self.queries()),
            self.gather((weights * self.thinning()).mT @ upstream),
            None if self.bias is None else self.bias_gradient(score_gradient),
            None if self.sinks is None else -(self.recomputed(self.sink()) * row).sum((0, 2, 3)),
        ]
