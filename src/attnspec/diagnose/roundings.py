"""The coarser formats through which an implementation may silently pass its numbers."""

from collections.abc import Callable

import torch
from torch import Tensor

TF32_LOST = 2**13  # the last 13 bits of a float32's fraction


def to_tf32(x: Tensor, nearest: bool) -> Tensor:
    bits = x.float().contiguous().view(torch.int32) + nearest * TF32_LOST // 2
    return (bits & -TF32_LOST).view(torch.float32).to(x.dtype)


ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "float16": lambda x: x.half().to(x.dtype),
    "TF32": lambda x: to_tf32(x, nearest=True),
    "TF32 (truncated)": lambda x: to_tf32(x, nearest=False),
}
