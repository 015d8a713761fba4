"""One call of attention, in the specification's own layout: batch, head, position, channel."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor

Window = tuple[int | None, int | None]  # keys to the left and to the right; None is unbounded


@dataclass(frozen=True, kw_only=True)
class Form:
    """How the inputs are handed over and what is asked back. None of it changes the answer."""

    axes: int = 4  # 3 leaves out the head axis, and 2 the batch axis too
    mask_encoding: str = "bool"  # or "number", for 0 and 1
    mask_axes: str = "BHLS"
    bias_axes: str = "BHLS"
    bias_is_mask: bool = False  # it only hides keys
    strides: str | None = None  # an input's name or "all", then one of `strides.LAYOUTS`
    returns: tuple[str, ...] = ()  # "weights", "lse"
    wrt: tuple[str, ...] = ()  # the inputs that require a gradient
    training: bool = True
    seed: int = 0  # for a subject that takes its dropout seed as an argument


@dataclass(frozen=True, kw_only=True)
class Inputs:
    q: Tensor  # (B, H, L, D)
    k: Tensor  # (B, Hkv, S, D)
    v: Tensor  # (B, Hkv, S, Dv)
    scale: float | None = None
    softcap: float | None = None
    bias: Tensor | None = None  # 4-D, broadcasts to (B, H, L, S); -inf hides a key
    sinks: Tensor | None = None  # (H,)
    mask: Tensor | None = None  # 4-D bool, broadcasts to (B, H, L, S); True is visible
    padding: Tensor | None = None  # (B, S) bool; True is a real key
    query_lengths: Tensor | None = None  # (B,)
    key_lengths: Tensor | None = None  # (B,)
    causal: bool = False
    offset: int | None = None  # query i stands at key i + offset; None follows the convention
    window: Window | None = None
    dropout: float = 0.0
    form: Form = field(default_factory=Form)

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def formed(self, **changes: Any) -> Self:
        return replace(self, form=replace(self.form, **changes))

    @property
    def scores_shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, _ = self.q.shape
        return batch, heads, queries, self.k.shape[2]

    @property
    def effective_scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5 if self.scale is None else self.scale)
