"""Attention in float64, straight from `spec/attention.md`. `bounds.py` says how far a subject may stray."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.kinds.attention.inputs import Inputs

NO_SINK = torch.full((1, 1, 1, 1), -math.inf, dtype=torch.float64, device="cpu")


def rows_of(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None or x.shape[2] == 1 else x[:, :, rows]


def visibility(inputs: Inputs, conventions: Mapping[str, str], rows: Tensor | None = None) -> Tensor:
    """Which keys each query sees: (B, H, L, S), or only these rows of that."""
    batch, heads, queries, keys = inputs.scores_shape
    query, key = (torch.arange(queries) if rows is None else rows)[:, None], torch.arange(keys)
    last_query, last_key = (
        full if lengths is None else lengths.view(batch, 1, 1, 1)
        for lengths, full in ((inputs.query_lengths, queries), (inputs.key_lengths, keys))
    )
    visible = (query < last_query) & (key < last_key)
    if inputs.offset is not None:
        position = query + inputs.offset
    elif conventions["causal"] == "top_left":
        position = query
    elif conventions["ragged_corner"] == "sample":
        position = query + last_key - last_query
    else:
        position = query + keys - queries
    left, right = inputs.window or (None, None)
    if inputs.causal:
        visible = visible & (key <= position)
    if left is not None:
        visible = visible & (key >= position - left)
    if right is not None:
        visible = visible & (key <= position + right)
    if inputs.mask is not None:
        visible = visible & rows_of(inputs.mask, rows)
    if inputs.padding is not None:
        visible = visible & inputs.padding[:, None, None]
    if inputs.bias is not None:  # the lowest finite number is the customary spelling of -inf
        lowest = max(torch.finfo(inputs.q.dtype).min, torch.finfo(inputs.bias.dtype).min)
        visible = visible & ~(rows_of(inputs.bias, rows) <= lowest)
    return visible.expand(batch, heads, len(query), keys)


def kv_head_of_each(heads: int, kv_heads: int, conventions: Mapping[str, str]) -> Tensor:
    head = torch.arange(heads)
    return head // (heads // kv_heads) if conventions["grouping"] == "blocks" else head % kv_heads


class Forward:
    """Every intermediate of one call, or of some `rows` of it. `kept` marks what survived dropout."""

    def __init__(
        self,
        inputs: Inputs,
        conventions: Mapping[str, str],
        kept: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> None:
        self.inputs = inputs
        heads, self.kv_heads = inputs.q.shape[1], inputs.k.shape[1]
        self.kv_head = kv_head_of_each(heads, self.kv_heads, conventions)
        self.q = rows_of(inputs.q, rows).double()
        self.k, self.v = self.for_each_head(inputs.k), self.for_each_head(inputs.v)
        self.visible = visibility(inputs, conventions, rows)
        self.hidden = ~self.visible
        self.has_keys = self.visible.any(-1, keepdim=True)

        self.products = (self.q @ self.k.mT).mul_(inputs.effective_scale)
        cap = inputs.softcap
        self.capped = self.products if cap is None else cap * torch.tanh(self.products / cap)
        self.bias = (
            None if inputs.bias is None else rows_of(inputs.bias, rows).double().where(self.visible, 0.0)
        )
        scores = self.capped if self.bias is None else self.capped + self.bias
        scores = scores.masked_fill(self.hidden, -math.inf)
        self.sink = NO_SINK if inputs.sinks is None else inputs.sinks.double().view(1, -1, 1, 1)

        self.peak = torch.maximum(scores.amax(-1, keepdim=True), self.sink).nan_to_num(neginf=0.0)
        self.shifted = scores - self.peak
        terms, sink_term = self.shifted.exp(), (self.sink - self.peak).exp()
        # The peak's own term is 1, so only a row with no key and no sink is clamped.
        self.total = (terms.sum(-1, keepdim=True) + sink_term).clamp(min=1)
        self.weights, self.sink_weight = terms / self.total, sink_term / self.total
        self.log_total = self.total.log()
        self.log_weights = self.shifted - self.log_total
        self.lse = self.peak + self.log_total
        self.survival = None if kept is None else kept.double() / (1 - inputs.dropout)
        self.output = self.dropped(self.weights) @ self.v

    def dropped(self, weights: Tensor) -> Tensor:
        return weights if self.survival is None else weights * self.survival

    def for_each_head(self, kv: Tensor) -> Tensor:
        return kv.double() if len(self.kv_head) == self.kv_heads else kv.double()[:, self.kv_head]

    def summed_over_group(self, each_head: Tensor) -> Tensor:
        batch, _, *rest = each_head.shape
        return each_head.new_zeros(batch, self.kv_heads, *rest).index_add_(1, self.kv_head, each_head)


@dataclass(frozen=True)
class Upstream:
    output: Tensor
    weights: Tensor | None = None
    lse: Tensor | None = None  # (B, H, L, 1)


class Backward:
    def __init__(self, forward: Forward, upstream: Upstream) -> None:
        f, inputs = forward, forward.inputs
        self.d_output = upstream.output.double()
        self.d_lse = torch.zeros_like(f.lse) if upstream.lse is None else upstream.lse.double()
        self.d_weights = f.dropped(self.d_output @ f.v.mT)
        if upstream.weights is not None:
            self.d_weights = self.d_weights + upstream.weights.double()
        self.mean = (f.weights * self.d_weights).sum(-1, keepdim=True)
        self.surplus = self.d_weights - self.mean + self.d_lse
        self.d_scores = f.weights * self.surplus
        self.slope = None if inputs.softcap is None else 1 - (f.capped / inputs.softcap) ** 2
        self.d_products = self.d_scores if self.slope is None else self.d_scores * self.slope
        self.gradients = {
            "q": inputs.effective_scale * (self.d_products @ f.k),
            "k": inputs.effective_scale * f.summed_over_group(self.d_products.mT @ f.q),
            "v": f.summed_over_group(f.dropped(f.weights).mT @ self.d_output),
        }
        if inputs.bias is not None:
            self.gradients["bias"] = self.d_scores.sum_to_size(inputs.bias.shape)
        if inputs.sinks is not None:
            self.gradients["sinks"] = (f.sink_weight * (self.d_lse - self.mean)).sum((0, 2, 3))
