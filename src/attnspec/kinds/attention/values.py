"""Fills the tensors that a case describes. Each recipe aims at one way of going wrong."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnspec.kinds.attention.inputs import Inputs

if TYPE_CHECKING:
    from attnspec.kinds.attention.cases import AttentionCase

FAR = 3e5  # well past the usual finite stand-ins for infinity, such as -1e4 and -65504
FAR_IN_FLOAT16 = 2.4e4  # an unscaled product this large still leaves headroom


def normal(case: "AttentionCase", purpose: str, *shape: int) -> Tensor:
    """Drawn in float64 only where its extra digits survive."""
    dtype = torch.promote_types(case.torch_dtype, torch.float32)
    return torch.randn(shape, generator=case.generator(purpose), dtype=dtype, device="cpu")


def uniform(case: "AttentionCase", purpose: str, *shape: int) -> Tensor:
    return torch.rand(shape, generator=case.generator(purpose), dtype=torch.float32, device="cpu")


def integers(case: "AttentionCase", purpose: str, *shape: int) -> Tensor:
    """From 0 to 3, each different from the one before it, so that small cases are not degenerate."""
    steps = torch.randint(1, 4, shape, generator=case.generator(purpose), device="cpu")
    return (steps.cumsum(-2) % 4).float()


def far_score(case: "AttentionCase") -> float:
    return FAR_IN_FLOAT16 / math.sqrt(case.width) if case.dtype == "float16" else FAR


def chosen_lane(case: "AttentionCase") -> int:
    return case.random("lane").randrange(case.width)


def queries_and_keys(case: "AttentionCase") -> tuple[Tensor, Tensor]:
    q_shape = (case.batch, case.heads, case.rows, case.width)
    k_shape = (case.batch, case.kv_heads, case.keys, case.width)
    fill = integers if case.scores == "integers" else normal
    q, k = fill(case, "q", *q_shape), fill(case, "k", *k_shape)
    root = math.sqrt(case.width)
    past_exp = 800 if case.dtype == "float64" else 120

    def shift_scores(by: float | Tensor, size: float) -> None:
        lane = chosen_lane(case)
        q[..., lane] = factor = math.sqrt(size * root)
        k[..., lane] = (k[..., lane] + by * root) / factor

    def keep_one_lane() -> None:  # a product of one term is exact in any order of summation
        q.mul_(torch.arange(case.width) == (uniform(case, "lanes", *q_shape[:3], 1) * case.width).long())

    match case.scores:
        case "integers":
            q = q % 2 + 1
        case "normal":
            pass
        case "zero":
            q.zero_()
        case "sparse":
            keep_one_lane()
            q *= root
        case "sharp":
            q, k = 3 * q, 3 * k
        case "positive":
            q, k = q.abs(), k.abs() / root
        case "tiny":
            q, k = q * 1e-3, k * 1e-3
        case "lopsided":  # moderate scores from factors of very different sizes
            factor = 64.0 if case.dtype == "float16" else 1e6
            q, k = q * factor, k / factor
        case "large":
            q, k = q * 12, k * 12
        case "negative":
            shift_scores(-25, 25)
        case "underflowing":  # exp of the score itself is zero
            shift_scores(-past_exp, past_exp)
        case "overflowing":
            shift_scores(past_exp, past_exp)
        case "far_below":
            shift_scores(-far_score(case), far_score(case))
        case "far_above":
            shift_scores(far_score(case), far_score(case))
        case "rising" | "falling":  # the running maximum changes in every tile, or in none
            ramp = torch.linspace(-6, 6, case.keys)
            shift_scores(ramp if case.scores == "rising" else -ramp, 6)
        case "spike":  # one late key dwarfs all the tiles before it
            shift_scores(100.0 * (torch.arange(case.keys) == case.keys * 3 // 4), 10)
        case "tied" | "tied_far":
            keep_one_lane()
            size = math.sqrt((far_score(case) if case.scores == "tied_far" else 200) * root)
            q, k = q.clamp(-1, 1) * size, (k[:, :, :1].clamp(-1, 1) * size).repeat(1, 1, case.keys, 1)
        case "one_power_of_two":  # only the last key scores, as low as leaves its weight a normal number
            q, k, lane = torch.zeros_like(q), torch.zeros_like(k), chosen_lane(case)
            q[..., lane] = 2.0 ** math.floor(math.log2(root))
            k[:, :, -1, lane] = -8 if case.dtype == "float16" else -64
        case "beyond_float16":  # q·k does not fit, though the scaled score does
            q, k = (q.abs().clamp(max=1) / 8 + 1) * 290 / root, (k.clamp(-1, 1) / 8 + 1) * 290 / root
        case _:
            raise ValueError(f"no recipe for scores={case.scores!r}")
    return q.to(case.torch_dtype), k.to(case.torch_dtype)


def values(case: "AttentionCase") -> Tensor:
    shape = (case.batch, case.kv_heads, case.keys, case.channels)

    def sizes() -> Tensor:  # samples and heads differ, so that mixing them up shows
        return 1 + torch.arange(case.batch * case.kv_heads).view(*shape[:2], 1, 1) / 2

    def keys() -> Tensor:
        return torch.arange(case.keys)[:, None]

    match case.values:
        case "integers":
            v = integers(case, "v", *shape) + 1
        case "normal":
            v = normal(case, "v", *shape)
        case "shifted":
            v = normal(case, "v", *shape) + 3
        case "constant":
            v = (0.7 * sizes()).expand(shape)
        case "one_hot":  # the output reads the weights, folded onto the channels
            v = (keys() % case.channels == torch.arange(case.channels)) * sizes()
        case "markers":  # the output reads the weights of a few telling keys, however many there are
            v = (keys() == torch.tensor(marked_keys(case))) * sizes()
        case "large":
            v = normal(case, "v", *shape) * (50 if case.dtype == "float16" else 1e15)
        case "tiny":
            v = normal(case, "v", *shape) * (1e-3 if case.dtype == "float16" else 1e-15)
        case "near_float16_limit":
            v = 2e4 + 2e4 * uniform(case, "v", *shape)
        case _:
            raise ValueError(f"no recipe for values={case.values!r}")
    return v.to(case.torch_dtype).contiguous()


def marked_keys(case: "AttentionCase") -> list[int]:
    """The ends and the last query's diagonal first, then tile edges and keys at random."""
    rng, last = case.random("markers"), case.keys - 1
    edges = [edge + step for edge in range(16, case.keys, 16) for step in (-1, 0)]
    others = [rng.choice(edges) if edges and n % 2 else rng.randint(0, last) for n in range(case.channels)]
    ends = [last, 0, max(last - 1, 0), min(case.rows - 1, last)]
    return [*dict.fromkeys(ends), *others][: case.channels]


def shape_of(case: "AttentionCase", axes: str) -> list[int]:
    sizes = {"B": case.batch, "H": case.heads, "L": case.rows, "S": case.keys}
    return [size if axis in axes else 1 for axis, size in sizes.items()]


def mask(case: "AttentionCase", pattern: str | None, axes: str) -> Tensor | None:
    if pattern is None:
        return None
    batch, heads, rows, keys = shape = shape_of(case, axes)
    purpose, key = f"mask {axes}", torch.arange(keys)
    cut = (uniform(case, purpose, batch, heads, 1, 1) ** 0.5 * keys).long()  # mostly past the first tile
    chosen = key == (uniform(case, purpose + " key", batch, heads, rows, 1) * keys).long()
    match pattern:
        case "all":
            visible = key >= 0
        case "random":
            visible = (uniform(case, purpose, *shape) < 0.5) | chosen
        case "one":
            visible = chosen
        case "left":
            visible = key >= cut
        case "right":
            visible = key < keys - cut
        case "blocks":  # whole tiles hidden between visible ones
            blocks = uniform(case, purpose, batch, heads, rows // 32 + 1, keys // 32 + 1) < 0.5
            visible = blocks[:, :, torch.arange(rows) // 32][..., key // 32] | (key == cut)
        case "empty_rows":
            row = torch.arange(batch * heads * rows).view(batch, heads, rows, 1)
            visible = (row % 2 == 1) & ((uniform(case, purpose, *shape) < 0.5) | chosen)
        case _:
            raise ValueError(f"no recipe for mask={pattern!r}")
    return visible.expand(shape).contiguous()


def padding(case: "AttentionCase") -> Tensor | None:
    real = mask(case, case.padding, "BS")
    return None if real is None else real[:, 0, 0]


def bias(case: "AttentionCase") -> Tensor | None:
    if case.bias is None and not case.additive_mask:
        return None
    batch, heads, rows, keys = shape = shape_of(case, case.bias_axes)
    dtype = torch.float32 if case.float32_bias else case.torch_dtype
    match case.bias:
        case None | "zero":
            added = torch.zeros(shape)
        case "integers":  # with zeros and ones, which a cast to bool would take for a mask
            added = integers(case, "bias", batch, heads, rows * keys, 1).view(shape) - 2
        case "normal":
            added = normal(case, "bias", *shape)
        case "slopes":
            distance = (torch.arange(rows)[:, None] - torch.arange(keys)).abs()
            added = -distance * (0.02 + 0.3 * uniform(case, "bias", batch, heads, 1, 1))
        case "steep":
            added = 40 * normal(case, "bias", *shape)
        case "far_below":
            added = normal(case, "bias", *shape) - far_score(case)
        case "sunken":  # what a finite stand-in for infinity leaves in a row that hides every key
            added = torch.full(shape, -1e4 if case.dtype == "float16" else -1e9)
        case _:
            raise ValueError(f"no recipe for bias={case.bias!r}")
    added = added.to(dtype)
    if case.additive_mask and (visible := mask(case, case.mask, case.bias_axes)) is not None:
        lowest = max(torch.finfo(dtype).min, torch.finfo(case.torch_dtype).min)
        added = added.masked_fill(~visible, -math.inf if case.mask_encoding == "infinite" else lowest)
    return added


def sinks(case: "AttentionCase") -> Tensor | None:
    if case.sinks is None:
        return None
    level = {"normal": 1.0, "dominant": 100.0, "negligible": -3e4}[case.sinks]
    return (normal(case, "sinks", case.heads) + level).to(case.torch_dtype)


def lengths(case: "AttentionCase") -> tuple[Tensor | None, Tensor | None]:
    if case.lengths is None:
        return None, None
    rng = case.random("lengths")

    def ragged(full: int) -> Tensor:
        shorter = [rng.choice([1, rng.randint(1, full), max(full - 1, 1)]) for _ in range(case.batch)]
        if case.batch > 1:
            shorter[rng.randrange(case.batch)] = full
        return torch.tensor([full] * case.batch if case.lengths == "full" else shorter)

    key_lengths = ragged(case.keys)
    if case.lengths == "some_empty" and case.batch > 1:
        key_lengths[key_lengths.argmin()] = 0
    query_lengths = None
    if case.lengths == "both":
        query_lengths = key_lengths if case.rows == case.keys else ragged(case.rows)
    if case.long_keys:
        least = torch.tensor(case.rows) if query_lengths is None else query_lengths
        key_lengths = key_lengths.maximum(least).clamp(max=case.keys)
    return query_lengths, key_lengths


def upstream(case: "AttentionCase", like: Tensor, purpose: str) -> Tensor:
    """The gradient that flows back into `like`."""
    if case.scores == "integers":
        flow = integers(case, purpose, like.numel(), 1).view(like.shape) - 1.5
    else:
        flow = normal(case, purpose, *like.shape)
    if case.scores == "sparse":  # few terms in each sum keep its bound tight
        flow *= uniform(case, f"sparse {purpose}", *like.shape) < 2 / like.shape[-1]
    if case.strides in ("upstream expanded", "all expanded"):
        flow = flow[:1].expand_as(flow)
    return flow.to(case.torch_dtype)


def with_repeated_samples(inputs: Inputs) -> Inputs:
    """A tensor can be handed over with a batch stride of zero only if its samples are equal."""
    which, _, layout = (inputs.form.strides or "").partition(" ")
    if layout != "expanded":
        return inputs
    names = [name for name in ("q", "k", "v", "mask", "bias") if which in (name, "all")]
    tensors = {name: x for name in names if (x := getattr(inputs, name)) is not None}
    return inputs.but(**{name: x[:1].expand_as(x).clone() for name, x in tensors.items()})
