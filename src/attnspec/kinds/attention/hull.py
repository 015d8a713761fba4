"""What any row must obey whatever its weights, at a cost linear in the length; see `spec/accuracy.md`."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attnspec.core.errors import Violation
from attnspec.core.precision import EXP_ROUNDOFFS, precision_under
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import visibility

COARSEST_LSE = 1 / 8  # a log-sum-exp may be rounded, but not until it no longer resolves the weights
ROWS_AT_ONCE = 64


def assert_inside_hull(output: Tensor, head: Inputs, conventions: Mapping[str, str]) -> None:
    """Each row of one head that sees a key is finite, and between the least and the greatest values."""
    __tracebackhide__ = True
    p, keys = precision_under(head.q.dtype, conventions), head.k.shape[2]
    low, high = head.v[0, 0].double().aminmax(dim=0)
    if head.sinks is not None:
        low, high = low.clamp(max=0), high.clamp(min=0)
    lse_rounding = COARSEST_LSE
    if head.bias is None and head.sinks is None:
        longest = float(head.q.double().norm(dim=-1).amax() * head.k.double().norm(dim=-1).amax())
        lse_rounding = min(lse_rounding, 4 * p.u_sum * (longest * abs(head.effective_scale) + math.log(keys)))
    gain = math.expm1(
        (5 + 2 * math.log(keys + 1)) * p.u + (3 * keys + EXP_ROUNDOFFS) * p.u_sum + lse_rounding
    )
    largest = low.abs().maximum(high.abs())
    slack = (gain + 2 * p.tiny * keys) * largest + 2 * p.tiny + keys * p.tiny_sum
    inside = (output >= low - slack) & (output <= high + slack)
    outside = ~inside & (
        largest + slack < p.largest
    )  # where a right result could overflow, nothing is judged
    for rows in torch.split(outside.any(-1).nonzero().flatten(), ROWS_AT_ONCE):
        with_keys = rows[visibility(head, conventions, rows)[0, 0].any(-1)]
        if len(with_keys):
            row = int(with_keys[0])
            channel = int(outside[row].nonzero()[0])
            raise Violation(
                f"output{[0, 0, row, channel]} is {float(output[row, channel]):.6g}; expected a mean of "
                f"values that lie between {float(low[channel]):.6g} and {float(high[channel]):.6g}",
                tensor="output",
                index=(0, 0, row, channel),
            )
