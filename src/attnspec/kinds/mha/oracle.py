"""Multi-head attention in float64, with the bound derived in `spec/mha.md`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attnspec.core.choices import Conventions
from attnspec.core.compare import Bounded
from attnspec.core.precision import Precision, precision_of
from attnspec.inside.sites.rules.bias import alibi_slopes
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.inputs import Inputs, Window
from attnspec.kinds.attention.subject import CHOICES
from attnspec.kinds.mha.cases import Scene

# The matrices "q", "k", "v" and "o", each applied as x @ w, and the biases "q bias" and so on.
# A missing "o" is the identity, and a missing bias is zero.
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Rotary:
    pairing: str  # channel i turns with i + R/2 ("halves") or with its "neighbours"
    base: float
    width: int | None = None  # R, the leading channels that turn; None for all
    turns: str = "qk"
    flaw: str | None = None

    def angles(self, positions: Tensor, head_width: int) -> Tensor:
        width = self.width or head_width
        return positions[:, None] * self.base ** (-torch.arange(0, width, 2).double() / width)

    def parts(self, x: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel: its angle, its partner, and the sign of the partner's term."""
        _, heads, length, width = x.shape
        if self.flaw == "by_head":
            angles = self.angles(torch.arange(heads), width)[:, None]
        else:
            angles = self.angles(torch.arange(length) if positions is None else positions, width)
        half, halves = angles.shape[-1], self.pairing == "halves"
        channel = torch.arange(2 * half)
        partner = channel.roll(half) if halves else channel ^ 1
        angles = angles[..., channel % half if halves != (self.flaw == "mixed_pairing") else channel // 2]
        partner = torch.cat([partner, torch.arange(2 * half, width)])
        sign = torch.where((partner > torch.arange(width)) & (self.flaw != "unsigned"), -1, 1)
        return torch.nn.functional.pad(angles, (0, width - 2 * half)), partner, sign

    def apply(self, x: Tensor, positions: Tensor | None) -> Tensor:
        angles, partner, sign = self.parts(x, positions)
        return x * angles.cos() + sign * x[..., partner] * angles.sin()

    def bounded(self, x: Bounded, positions: Tensor | None, u: float) -> Bounded:
        angles, partner, _ = self.parts(x.value, positions)
        roundings = 4 + angles * (4 + torch.tensor(self.base).log())
        error = x.bound + u * roundings * (x.value.abs() + x.bound)
        return Bounded(self.apply(x.value, positions), error + error[..., partner])


@dataclass(frozen=True)
class Norm:
    centred: bool  # LayerNorm, not RMSNorm
    across_heads: bool
    eps: float

    def spread(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - self.mean(x) if self.centred else x
        return centred, (self.mean(centred**2) + self.eps).sqrt()

    def mean(self, x: Tensor) -> Tensor:
        return x.mean((1, 3) if self.across_heads else 3, keepdim=True)

    def apply(self, x: Tensor) -> Tensor:
        return torch.div(*self.spread(x))

    def bounded(self, x: Bounded, p: Precision) -> Bounded:
        count = x.value.shape[3] * (x.value.shape[1] if self.across_heads else 1)
        error = x.bound + (4 * p.u + count * p.u_sum) * x.value.abs()
        error = error + self.mean(error) if self.centred else error
        centred, size = self.spread(x.value)
        drift, value = self.mean(error**2).sqrt(), centred / size
        return Bounded(value, (error + value.abs() * drift) / (size - drift).clamp(min=self.eps**0.5))


@dataclass(frozen=True, kw_only=True)
class Design:
    """An architecture that the specification knows."""

    heads: int
    kv_heads: int
    grouping: str = "blocks"
    scale: float | None = None
    softcap: float | None = None
    window: Window | None = None
    rotary: Rotary | None = None
    alibi: bool = False
    norm: Norm | None = None
    sinks: tuple[float, ...] | None = None  # one logit for each head
    float32_products: str = "float32"
    table_roundoff: float = 0.0  # of the dtype in which the module came

    @property
    def conventions(self) -> Mapping[str, str]:
        conventions = Conventions(CHOICES)
        conventions["grouping"] = self.grouping
        return conventions

    def split(self, role: str, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.heads if role == "q" else self.kv_heads, -1)).transpose(1, 2)

    def inputs(self, scene: Scene, projections: Mapping[str, Tensor]) -> Inputs:
        """The call of attention, given the projections of the scene's tokens."""
        qkv = {role: self.split(role, x) for role, x in projections.items()}
        if self.norm:
            qkv |= {role: self.norm.apply(qkv[role]) for role in "qk"}
        if self.rotary:
            qkv |= {role: self.rotary.apply(qkv[role], scene.positions) for role in self.rotary.turns}
        bias = scene.bias
        if self.alibi:
            distance = (torch.arange(qkv["q"].shape[2])[:, None] - torch.arange(qkv["k"].shape[2])).abs()
            bias = (0 if bias is None else bias) - alibi_slopes(self.heads).view(1, -1, 1, 1) * distance
        return Inputs(q=qkv["q"], k=qkv["k"], v=qkv["v"], bias=bias, scale=self.scale).but(
            softcap=self.softcap,
            sinks=torch.tensor(self.sinks) if self.sinks else None,
            window=self.window,
            mask=scene.mask,
            padding=scene.padding,
            causal=scene.causal,
        )


def origins(scene: Scene) -> dict[str, Tensor]:
    sources = scene.sources or (scene.x,)
    return {"q": scene.x.double(), "k": sources[0].double(), "v": sources[-1].double()}


def project(x: Tensor, weights: Weights, role: str) -> Tensor:
    product = x @ weights[role].double() if role in weights else x
    return product + weights.get(f"{role} bias", 0)


def projections(scene: Scene, weights: Weights) -> dict[str, Tensor]:
    return {role: project(x, weights, role) for role, x in origins(scene).items()}


def merged(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


def projected(x: Bounded, weights: Weights, role: str, p: Precision) -> Bounded:
    if role not in weights:
        return x
    size = weights[role].double().abs()
    terms = (size > 0).sum(0) + 1  # adding a zero is exact
    absolute = (x.value.abs() + x.bound) @ size + weights.get(f"{role} bias", torch.zeros(())).abs()
    rounding = (2 * p.u + terms.double() * p.u_sum) * absolute + p.tiny + len(size) * p.tiny_sum
    return Bounded(project(x.value, weights, role), x.bound @ size + rounding)


class AfterProjection(Expected):
    """Attention whose q, k and v already carry errors."""

    def __init__(self, inputs: Inputs, design: Design, errors: Weights, precision: Precision) -> None:
        super().__init__(inputs, design.conventions)
        self.design, self.errors, self.precision = design, errors, precision

    @cached_property
    def capped_error(self) -> Tensor:
        f, q_error, k_error = self.exact, self.errors["q"], self.exact.for_each_head(self.errors["k"])
        inherited = q_error @ (f.k.abs() + k_error).mT + f.q.abs() @ k_error.mT
        error = super().capped_error + self.inputs.effective_scale * inherited
        if self.design.alibi:  # a row may be shifted by as much as the slope times the length
            reach = alibi_slopes(self.design.heads).view(-1, 1, 1) * max(error.shape[2:])
            error = error + 4 * max(self.precision.u, self.design.table_roundoff) * reach
        return error

    @cached_property
    def output(self) -> Bounded:
        own, envelope = super().output, self.exact.weights + self.forward_weight_error
        return Bounded(own.value, own.bound + envelope @ self.exact.for_each_head(self.errors["v"]))


def attention_of(scene: Scene, weights: Weights, design: Design) -> AfterProjection:
    """The heads, from three separate projections."""
    p, errors = precision_of(scene.x.dtype, "float32", design.float32_products), {}
    for role, x in origins(scene).items():
        flat = projected(Bounded(x, torch.zeros_like(x)), weights, role, p)
        heads = Bounded(design.split(role, flat.value), design.split(role, flat.bound))
        if design.norm and role != "v":
            heads = design.norm.bounded(heads, p)
        if design.rotary and role != "v":
            heads = design.rotary.bounded(heads, scene.positions, max(p.u, design.table_roundoff))
        errors[role] = heads.bound
    inputs = design.inputs(scene, projections(scene, weights))
    return AfterProjection(inputs, design, errors, p)


def multi_head(scene: Scene, weights: Weights, design: Design) -> Bounded:
    """The output, (B, L, ·)."""
    heads = attention_of(scene, weights, design)
    return projected(heads.output.map(merged), weights, "o", heads.precision)
