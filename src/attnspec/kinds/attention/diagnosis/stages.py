"""The values that right attention passes through, in the usual orders of its steps."""

import math
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from attnspec.diagnose.lines.stages import Stages
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Backward, Forward, Upstream, visibility
from attnspec.kinds.attention.values import upstream

BASE_TWO = math.log2(math.e)
RULES: dict[str, Any] = {"causal": False} | dict.fromkeys(("window", "mask", "padding", "key_lengths"))


def partial_visibilities(inputs: Inputs, conventions: Mapping[str, str]) -> Iterator[Tensor]:
    """The rules that hide keys may be applied one by one."""
    used = [name for name, off in RULES.items() if getattr(inputs, name) is not off]
    for count in range(len(used) + 1):
        for left_out in combinations(used, count):
            yield visibility(inputs.but(**{name: RULES[name] for name in left_out}), conventions)
    left, right = inputs.window or (None, None)
    for side in ((left, None), (None, right)) if inputs.window else ():
        yield visibility(inputs.but(window=side), conventions)
        yield visibility(inputs.but(**RULES | {"window": side}), conventions)


def backward_values(case: AttentionCase, exact: Forward) -> list[Tensor]:
    flow = upstream(case, exact.output.to(case.torch_dtype), "output") * exact.has_keys
    back, scale = Backward(exact, Upstream(flow)), exact.inputs.effective_scale
    values = [back.d_output, back.d_output * exact.output, back.d_weights, exact.weights * back.d_weights]
    values += [back.mean, back.surplus, back.d_scores, exact.weights.mT @ back.d_output]
    for d_products in (back.d_products, back.d_products * scale):
        values += [d_products, d_products @ exact.k, d_products.mT @ exact.q]
    return [*values, *back.gradients.values()]


def stages_of(case: AttentionCase, conventions: Mapping[str, str]) -> Stages:
    inputs = case.inputs()
    exact, scale = Forward(inputs, conventions), inputs.effective_scale
    factors = (scale, abs(scale) ** 0.5, scale * BASE_TWO)
    values = [operand * factor for operand in (exact.q, exact.k) for factor in factors]
    if cap := inputs.softcap:
        values += [exact.products / cap, exact.capped / cap]

    biased = exact.capped if inputs.bias is None else exact.capped + inputs.bias.double()
    patterns = list(partial_visibilities(inputs, conventions))
    premature = []
    for scores in dict.fromkeys([exact.q @ exact.k.mT, exact.products, exact.capped, biased]):
        for masked in (scores, *(scores.masked_fill(~visible, -math.inf) for visible in patterns)):
            peak = masked.amax(-1, keepdim=True)
            values += [masked, masked * BASE_TWO] if scores is biased else [masked]
            premature += [peak, masked - peak, masked.exp(), masked.softmax(-1)]

    scores = biased.masked_fill(exact.hidden, -math.inf)
    values += [exact.peak, exact.shifted, exact.shifted * BASE_TWO, exact.log_total]
    for terms, sink in ((exact.shifted.exp(), exact.sink - exact.peak), (scores.exp(), exact.sink)):
        total = terms.sum(-1, keepdim=True)
        values += [terms, total, sink.exp(), total + sink.exp(), terms @ exact.v]
    if inputs.sinks is not None:  # as one more key
        values += [torch.cat([scores, exact.sink.expand_as(exact.peak)], -1)]
        values += [torch.cat([exact.weights, exact.sink_weight], -1)]
    values += [exact.weights, exact.lse, exact.output, *(backward_values(case, exact) if case.wrt else ())]
    return Stages(
        [inputs.q, inputs.k, inputs.v], values, patterns, [*factors, BASE_TWO, cap or 1.0], premature
    )
