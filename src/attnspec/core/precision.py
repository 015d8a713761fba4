"""The rounding that a right implementation may commit; see `spec/accuracy.md`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch

EXP_ROUNDOFFS = 64  # fast exponentials are good to 20 ulps, which is 40 roundoffs, and there is a division
TF32_ROUNDOFF = 2.0**-10  # ten bits of fraction, and a kernel may truncate to them
CONVENTIONS = {"float64_arithmetic": ("float64", "float32"), "float32_products": ("float32", "tf32")}


@dataclass(frozen=True)
class Precision:
    u: float  # unit roundoff of a stored intermediate
    u_sum: float  # unit roundoff of an accumulator
    tiny: float  # what underflow may cost a stored intermediate
    tiny_sum: float
    largest: float


@cache
def precision_of(
    dtype: torch.dtype, float64_arithmetic: str = "float64", float32_products: str = "float32"
) -> Precision:
    if dtype == torch.float32 and float32_products == "tf32":
        return replace(precision_of(dtype), u=TF32_ROUNDOFF)
    if dtype == torch.float64 and float64_arithmetic == "float32":
        dtype = torch.float32
    stored = torch.finfo(dtype)
    summed = torch.finfo(torch.promote_types(dtype, torch.float32))
    # In float64 the oracle errs as much as the subject.
    share = 1.0 if dtype == torch.float64 else 0.5
    # float16 underflows gradually everywhere; hardware may flush the other formats to zero.
    tiny = stored.tiny * stored.eps if dtype == torch.float16 else stored.tiny
    return Precision(stored.eps * share, summed.eps * share, tiny, summed.tiny, stored.max)


def precision_under(dtype: torch.dtype, conventions: Mapping[str, str]) -> Precision:
    return precision_of(dtype, *(conventions.get(name, values[0]) for name, values in CONVENTIONS.items()))
