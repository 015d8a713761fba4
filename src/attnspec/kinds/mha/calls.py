"""Spells a scene as the arguments of one module's `forward`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.core.subject import Subject
from attnspec.infer.roles import assign_named_roles, assign_users_roles
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import names
from attnspec.kinds.mha.cases import Scene
from attnspec.kinds.mha.oracle import Rotary

ROLES = {
    "x": names("q"),
    "mask": names("mask", "block_mask"),
    "padding": names("padding", "block_padding"),
    "lengths": names("key_lengths"),
    "table": names("rotary_table"),
    **{role: names(role) for role in ("causal", "weights", "cos", "sin", "positions", "start", "context")},
    "keys": names("k", "key_input"),
    "values": names("v", "value_input"),
}
TABLES = ("complex", "full", "half", "batched", "angles")  # how a rotary table may be handed over
TABLE_BASE = 10_000.0


@dataclass
class Caller:
    """The call form. Roles come from the signature, and probing fills in the rest."""

    defaults: dict[str, Any]
    roles: dict[str, str]
    sources: list[str]  # the parameters that take a second sequence
    widths: tuple[int, ...] = ()  # of x, then of each source
    table: tuple[str, int] | None = None  # one of TABLES, and the head width
    shapes: dict[str, list[str]] = field(default_factory=dict)  # feature → the mask axes that it takes
    causal_is_hint: bool = False  # the flag only describes a mask that must come with it

    @classmethod
    def of(cls, module: nn.Module, subject: Subject) -> "Caller":
        defaults, roles = parameters_of(module) or {"x": REQUIRED}, subject.roles
        assign_users_roles(subject, defaults, ROLES)
        assign_named_roles(subject, defaults, {"x": ROLES["x"]})
        roles.setdefault("x", next(iter(defaults)))
        assign_named_roles(subject, defaults, ROLES)
        unnamed = [n for n, d in defaults.items() if d is REQUIRED and n not in roles.values()]
        unnamed = [name for name in unnamed if "mask" not in name and "cache" not in name]
        sources = [roles[role] for role in ("keys", "values") if role in roles]
        sources = sources or [roles[role] for role in ("context",) if role in roles] or unnamed[:2]
        if unknown := [name for name in unnamed if name not in sources]:
            raise AuditError(
                f"Cannot tell what to pass for {', '.join(unknown)}. Wrap the module in one that supplies it."
            )
        return cls(defaults, roles, sources)

    @property
    def needs_sources(self) -> bool:
        return any(self.defaults[name] is REQUIRED for name in self.sources)

    @property
    def like_transformers(self) -> bool:
        """Such modules leave causality and windows to the mask that their model builds."""
        return self.roles["x"] == "hidden_states" and self.roles.get("mask") == "attention_mask"

    def arguments(self, scene: Scene, conventions: Mapping[str, str], turn: int) -> dict[str, Any]:
        """`turn` chooses among the mask shapes that the module takes."""
        batch, length, _ = scene.x.shape
        given = self.positions(batch, length, scene.x.dtype) | self.masks(scene, conventions, turn)
        if conventions["causality"] == "optional":
            given["causal"] = scene.causal
        laid_out = scene.map(lambda tokens: from_batch_first(tokens, conventions["layout"]))
        sources = laid_out.sources or (laid_out.x,) * len(self.sources) * self.needs_sources
        named = {self.roles[role]: value for role, value in given.items() if role in self.roles}
        named |= {self.roles["x"]: laid_out.x, **dict(zip(self.sources, sources, strict=False))}
        first, default = next(iter(self.defaults.items()))
        named.setdefault(first, None if default is REQUIRED else default)  # it goes by position
        return {n: named.get(n) for n, default in self.defaults.items() if n in named or default is REQUIRED}

    def masks(self, scene: Scene, conventions: Mapping[str, str], turn: int) -> dict[str, Tensor]:
        def shaped(tensor: Tensor, feature: str) -> Tensor:
            axes = self.shapes[feature][turn % len(self.shapes[feature])]
            full = tensor.expand(len(scene.x), *tensor.shape[1:])
            return {"LS": full[0, 0], "BLS": full[:, 0], "BS": full[:, 0, 0]}.get(axes, full).clone()

        found, dtype = {}, scene.x.dtype
        if scene.mask is not None:
            feature = "sample_mask" if len(scene.mask) > 1 else "mask"
            found["mask"] = encoded(shaped(scene.mask, feature), conventions["mask"], dtype)
        if scene.bias is not None:
            found["mask"] = shaped(scene.bias, "mask")
        if scene.padding is not None and self.padding_role == "lengths":
            found["lengths"] = scene.padding.sum(-1)
        elif scene.padding is not None:
            keep = shaped(scene.padding[:, None, None], "padding")
            found[self.padding_role] = encoded(keep, conventions["padding"], dtype)
        return found

    @property
    def padding_role(self) -> str:
        return next((role for role in ("padding", "lengths") if role in self.roles), "mask")

    def positions(self, batch: int, length: int, dtype: torch.dtype) -> dict[str, Any]:
        steps = torch.arange(length).expand(batch, length)
        found: dict[str, Any] = {
            role: value
            for role, value in {"start": 0, "positions": steps}.items()
            if self.defaults.get(self.roles.get(role, "")) is REQUIRED
        }
        if self.table is None:
            return found
        form, width = self.table
        angles = Rotary("halves", TABLE_BASE).angles(length, width)
        if form in ("full", "batched"):
            angles = angles.repeat(1, 2) if form == "full" else angles.repeat(batch, 1, 2)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        tables = {"complex": (1j * angles).exp().to(torch.complex64), "angles": angles.float()}
        return found | {"cos": cos, "sin": sin, "table": tables.get(form, (cos, sin))}


def encoded(keep: Tensor, encoding: str, dtype: torch.dtype) -> Tensor:
    if encoding == "additive":
        return torch.zeros(keep.shape, dtype=dtype).masked_fill(~keep, -math.inf)
    return keep if encoding == "keep" else ~keep


def from_batch_first(tokens: Tensor, layout: str) -> Tensor:
    if layout == "unbatched":
        return tokens[0]
    return tokens.transpose(0, 1).contiguous() if layout == "sequence_first" else tokens


def to_batch_first(tokens: Tensor, layout: str) -> Tensor:
    return tokens[None] if layout == "unbatched" else from_batch_first(tokens, layout)
