"""`assert_attention_close`: what `allclose` cannot be, for one call in a user's own test."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnspec.core.choices import Conventions
from attnspec.core.errors import AuditError, Misshapen, Violation
from attnspec.core.options import DTYPES, LIKES, require_one_of
from attnspec.core.reasons import by_user
from attnspec.kinds.attention import layouts
from attnspec.kinds.attention.apis import APIS
from attnspec.kinds.attention.inputs import Inputs, Window
from attnspec.kinds.attention.rows import CHOSEN_ROWS, assert_rows_right, spread_rows, telling_rows
from attnspec.kinds.attention.subject import CHOICES

LONGEST = 2**20  # queries or keys
MOST_SCORES = 2**26  # in a call that is checked whole


@dataclass(frozen=True)
class Closeness:
    rows: list[int]  # the queries that were checked, in every sample and head
    worst_ratio: float  # of error to bound
    checked: Tensor = field(repr=False, compare=False)  # (B, H, L): those rows, and each head's own


def assert_attention_close(
    output: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    offset: int | None = None,
    window: Window | None = None,
    key_lengths: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    like: str = "torch",
    settings: Mapping[str, str] | None = None,
    every_row: bool = False,
) -> Closeness:
    """Raise an `AssertionError` unless `output` is the attention of q, k and v, up to honest rounding.

    A bool `mask` keeps where it is True, and a float one is a bias. `like` and `settings` give the layout and
    the other conventions. Past 2²⁶ scores only chosen rows are recomputed, unless `every_row` is set.
    """
    __tracebackhide__ = True
    conventions = conventions_for(like, settings or {})
    output, q, k, v, mask, bias, sinks, key_lengths = map(
        as_tensor, (output, q, k, v, mask, bias, sinks, key_lengths)
    )
    q, k, v = (
        in_our_layout(x, conventions["layout"], name) for name, x in zip("qkv", (q, k, v), strict=True)
    )
    if mask is not None and mask.is_floating_point() and conventions["float_mask"] == "additive":
        bias = mask if bias is None else mask + bias
        mask = None
    inputs = Inputs(
        q=q,
        k=k,
        v=v,
        mask=None if mask is None else four_axes(mask).bool() ^ (conventions["mask"] == "block"),
        bias=None if bias is None else four_axes(bias),
        causal=causal,
        offset=offset,
        window=window and (unbounded_if_negative(window[0]), unbounded_if_negative(window[1])),
        key_lengths=None if key_lengths is None else torch.as_tensor(key_lengths, device="cpu"),
        scale=scale,
        softcap=softcap or None,
        sinks=None if sinks is None else sinks.detach().cpu(),
    )
    validate(inputs)
    output = in_our_layout(output, conventions["output_layout"], "output")
    if output.shape != (shape := (*q.shape[:3], v.shape[3])):
        raise Misshapen(f"as (B, H, L, D), the output has shape {list(output.shape)}; expected {list(shape)}")
    if not output.is_floating_point() or torch.finfo(output.dtype).eps > torch.finfo(q.dtype).eps:
        raise Violation(f"the output is {output.dtype} for {q.dtype} inputs; under autocast, pass them cast")
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):  # whatever the caller has set
        if every_row or math.prod(inputs.scores_shape) <= MOST_SCORES:
            rows, checked = torch.arange(q.shape[2]), torch.ones(q.shape[:3], dtype=torch.bool)
        else:
            rows = telling_rows(output, CHOSEN_ROWS, seed=0)
            checked = spread_rows(output, k.shape[2]).index_fill_(2, rows, True)
        worst, sharp = assert_rows_right(output, inputs, conventions, checked)
    if not sharp:
        warnings.warn(
            "On these inputs honest rounding may be as large as the output, so the check says little. "
            "Use smaller scores or a finer dtype, or attnspec.assert_conforms, which picks telling inputs.",
            stacklevel=2,
        )
    return Closeness(rows.tolist(), worst, checked)


def conventions_for(like: str, settings: Mapping[str, str]) -> Conventions:
    require_one_of("API", like, LIKES)
    conventions = Conventions(CHOICES)
    same_layout = {"output_layout": settings["layout"]} if "layout" in settings else {}
    for name, value in {**APIS[like].pins, **same_layout, **settings}.items():
        require_one_of("convention", name, CHOICES)
        conventions.pin(name, value, by_user("the caller"))
    return conventions


def as_tensor(x: Any) -> Any:
    """NumPy and JAX arrays become tensors."""
    if isinstance(x, np.ndarray):  # DLPack has no negative strides, and before NumPy 2 no read-only arrays
        return torch.from_numpy(x.copy())
    is_foreign = hasattr(x, "__dlpack__") and not isinstance(x, Tensor)
    return torch.from_dlpack(x) if is_foreign else x  # type: ignore[attr-defined]


def in_our_layout(x: Tensor, layout: str, name: str) -> Tensor:
    require_one_of("layout for this check", layout, layouts.PADDED)
    if not isinstance(x, Tensor) or not 2 <= x.ndim <= len(layout):
        found = f"shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise AuditError(f"{name} must be a tensor with the axes {layout}, not {found}.")
    # As in broadcasting, it is the leading axes that a caller leaves out.
    layout = "LD" if x.ndim == 2 else layout[-x.ndim :]
    sizes = dict(zip(layout, x.shape, strict=True))
    return layouts.restore(x.detach().cpu(), layout, tuple(sizes.get(axis, 1) for axis in layouts.OURS))


def four_axes(x: Tensor) -> Tensor:
    return x.detach().cpu()[(None,) * (4 - x.ndim)]


def unbounded_if_negative(side: int | None) -> int | None:
    return None if side is None or side < 0 else side


def validate(inputs: Inputs) -> None:
    q, k, v, scores = inputs.q, inputs.k, inputs.v, inputs.scores_shape
    shapes = f"as (B, H, L, D), q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}"
    require_one_of("dtype", str(q.dtype).removeprefix("torch."), DTYPES)
    if not q.dtype == k.dtype == v.dtype:
        raise AuditError(f"q, k and v must share a dtype, not {q.dtype}, {k.dtype} and {v.dtype}.")
    if not (q.numel() and k.numel() and v.numel()):
        raise AuditError(f"There is nothing to check: {shapes}.")
    if (
        k.shape[:3] != v.shape[:3]
        or q.shape[3] != k.shape[3]
        or len(k) not in (1, len(q))
        or scores[1] % k.shape[1]
    ):
        raise AuditError(f"The shapes do not fit together: {shapes}. Is the layout right? See `like`.")
    if max(scores[2:]) > LONGEST:
        raise AuditError(f"At most {LONGEST:,} queries and keys can be checked: {shapes}.")
    for name, shape in {
        "mask": scores,
        "bias": scores,
        "sinks": scores[1:2],
        "key_lengths": scores[:1],
    }.items():
        x = getattr(inputs, name)
        may_broadcast = len(shape) == 4
        if x is not None and (
            x.ndim != len(shape)
            or any(
                size != full and not (size == 1 and may_broadcast)
                for size, full in zip(x.shape, shape, strict=True)
            )
        ):
            raise AuditError(f"{name} has shape {list(x.shape)}, which does not fit {list(shape)}.")
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not all(extreme.isfinite() for extreme in x.aminmax()):
            raise AuditError(f"{name} holds NaN or infinity, for which nothing is specified.")
