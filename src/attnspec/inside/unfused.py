"""Fused operators in their plain pieces, so that a recording shows one form of attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnspec.core.torch_private import Operator, flex_in_pieces, schema_of, unrecorded

aten = torch.ops.aten


def unfused(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result, computed piece by piece, or `NotImplemented` if the operator is a piece itself."""
    if not isinstance(operator, Operator):  # it takes functions
        if operator.name() == "flex_attention":
            return flex_in_pieces(*args, **kwargs)
        with unrecorded():
            return operator(*args, **kwargs)
    if operator is aten.baddbmm.default:
        return biased_product(*args, **kwargs)
    if (pieces := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return pieces
    if str(operator).startswith("aten._scaled_dot_product") and (schema := schema_of(operator)):
        with unrecorded():
            output, *rest = operator(*args, **kwargs)
        named = dict(zip((one.name for one in schema.arguments), args, strict=False)) | kwargs
        return output.copy_(plain_attention(**named)), *rest  # into the kernel's own strides
    return NotImplemented


def biased_product(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left.bmm(right) * alpha
    return product + beta * bias if beta else product  # with no beta, the bias may hold anything


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    **rest: Any,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if (bias := rest.get("attn_mask", rest.get("attn_bias"))) is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    weights = torch.nn.functional.dropout(scores.softmax(-1).nan_to_num(0), rest.get("dropout_p", 0.0))
    return weights @ value
