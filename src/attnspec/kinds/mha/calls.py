"""Spells a scene as the arguments of one module's `forward`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.core.reasons import by_declaration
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
    "cache": names("cache"),
    "use_cache": names("use_cache"),
}
# How a rotary table may be handed over. Those of full width repeat their angles in halves, or in pairs.
TABLES = ("complex", "full", "half", "batched", "angles", "stacked")
TABLE_BASE = 10_000.0


class Table(NamedTuple):
    form: str  # one of TABLES
    width: int
    in_pairs: bool = False

    def lookalikes(self) -> list["Table"]:
        """Those of its shape, which a module therefore takes too: itself first."""
        if self.form == "half" and self.width % 4 == 0:
            return [self, *Table("full", self.width // 2).lookalikes()]
        return [self, self._replace(in_pairs=True)] if self.form in ("full", "batched") else [self]


@dataclass
class Spelling:
    """What probing finds about the form of the arguments."""

    widths: tuple[int, ...] = ()  # of x, then of each source
    table: Table | None = None
    positions: str | None = None  # their axes, "BL" or "L", if they are passed
    shapes: dict[str, list[str]] = field(default_factory=dict)  # feature → the mask axes that it takes
    numeric: set[str] = field(default_factory=set)  # "mask" or "padding", if it takes 0 and 1 but no booleans
    causal_is_hint: bool = False  # the flag only describes a mask that must come with it
    weights_alone: bool = False  # asked for its weights, it returns no output


@dataclass
class Caller:
    """The call form. Roles come from the signature, and probing fills in the spelling."""

    defaults: dict[str, Any]
    roles: dict[str, str]
    sources: list[str]  # the parameters that take a second sequence
    spelling: Spelling = field(default_factory=Spelling)

    @classmethod
    def of(cls, module: nn.Module, subject: Subject) -> "Caller":
        defaults, roles = parameters_of(module) or {"x": REQUIRED}, subject.roles
        assign_users_roles(subject, defaults, ROLES)
        assign_named_roles(subject, defaults, {"x": ROLES["x"]})
        if "x" not in roles:
            roles.assign("x", next(iter(defaults)), by_declaration("its first parameter"))
        # Beside a mask for the target, a decoder block's `src_mask` is that of its memory.
        assign_named_roles(subject, defaults, {"mask": names("target_mask")})
        assign_named_roles(subject, defaults, ROLES)
        unnamed = [n for n, d in defaults.items() if d is REQUIRED and n not in roles.values()]
        unnamed = [n for n in unnamed if "mask" not in n and "cache" not in n and not roles.is_the_users(n)]
        sources = [roles[role] for role in ("keys", "values") if role in roles]
        sources = sources or [roles[role] for role in ("context",) if role in roles] or unnamed[:2]
        if unknown := [name for name in unnamed if name not in sources]:
            raise AuditError(
                f"Cannot tell what to pass for {', '.join(unknown)}. Name its role with "
                f"--set role.{unknown[0]}=ROLE, or wrap the module in one that supplies it."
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
        given = self.positions(scene) | self.masks(scene, conventions, turn)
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
            axes = self.spelling.shapes[feature][turn % len(self.spelling.shapes[feature])]
            full = tensor.expand(len(scene.x), *tensor.shape[1:])
            return {"LS": full[0, 0], "BLS": full[:, 0], "BS": full[:, 0, 0]}.get(axes, full).clone()

        def encoded(keep: Tensor, name: str) -> Tensor:
            if conventions[name] == "additive":
                return torch.zeros(keep.shape, dtype=scene.x.dtype).masked_fill(~keep, -math.inf)
            flags = keep if conventions[name] == "keep" else ~keep
            return flags.to(scene.x.dtype) if name in self.spelling.numeric else flags

        found = {}
        if scene.mask is not None:
            feature = "sample_mask" if len(scene.mask) > 1 else "mask"
            found["mask"] = encoded(shaped(scene.mask, feature), "mask")
        if scene.bias is not None:
            found["mask"] = shaped(scene.bias, "mask")
        if scene.padding is not None and self.padding_role == "lengths":
            found["lengths"] = scene.padding.sum(-1)
        elif scene.padding is not None:
            keep = shaped(scene.padding[:, None, None], "padding")
            found[self.padding_role] = encoded(keep, "padding")
        return found

    @property
    def padding_role(self) -> str:
        return next((role for role in ("padding", "lengths") if role in self.roles), "mask")

    def requires(self, role: str) -> bool:
        return role in self.roles and self.defaults[self.roles[role]] is REQUIRED

    def positions(self, scene: Scene) -> dict[str, Any]:
        (batch, length, _), spelling = scene.x.shape, self.spelling
        steps = torch.arange(length) if scene.positions is None else scene.positions
        found: dict[str, Any] = {"start": 0} if self.requires("start") else {}
        if spelling.positions and (scene.positions is not None or self.requires("positions")):
            found["positions"] = steps.repeat(batch, 1) if spelling.positions == "BL" else steps.clone()
        if (table := spelling.table) is None:
            return found
        angles = Rotary("halves", TABLE_BASE).angles(steps, table.width)
        if table.form in ("full", "batched"):
            angles = angles.repeat_interleave(2, 1) if table.in_pairs else angles.repeat(1, 2)
        if table.form == "batched":
            angles = angles.repeat(batch, 1, 1)
        cos, sin = angles.cos().to(scene.x.dtype), angles.sin().to(scene.x.dtype)
        whole = {
            "complex": (1j * angles).exp().to(torch.complex64),
            "angles": angles.float(),
            "stacked": torch.stack([cos, sin], -1),
        }
        return found | {"cos": cos, "sin": sin, "table": whole.get(table.form, (cos, sin))}


def from_batch_first(tokens: Tensor, layout: str) -> Tensor:
    if layout == "unbatched":
        return tokens[0]
    return tokens.transpose(0, 1).contiguous() if layout == "sequence_first" else tokens


def to_batch_first(tokens: Tensor, layout: str) -> Tensor:
    return tokens[None] if layout == "unbatched" else from_batch_first(tokens, layout)
