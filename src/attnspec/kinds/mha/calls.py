"""Spells a scene as the arguments of one module's `forward`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnspec.core.choices import Roles
from attnspec.core.errors import AuditError
from attnspec.core.reasons import by_declaration
from attnspec.core.subject import Subject
from attnspec.infer.roles import assign_named_roles, assign_users_roles
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import names
from attnspec.inside.opening import Opening
from attnspec.kinds.mha.cases import Scene
from attnspec.kinds.mha.kept import Kept
from attnspec.kinds.mha.layouts import Grid, Shape, from_batch_first
from attnspec.kinds.mha.layouts import to_batch_first as to_batch_first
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
NAMELESS = "x"  # stands for the first argument of a `forward(*args)`
REPEATED = ("full", "batched", "full_angles", "angles_and_gain")
TABLE_BASE = 10_000.0


class Table(NamedTuple):
    form: str  # one of TABLES
    width: int
    in_pairs: bool = False
    or_gain: bool = True  # whether the module takes a number in place of the sines

    @property
    def holds_angles(self) -> bool:
        return "angles" in self.form

    def lookalikes(self) -> list["Table"]:
        """Those of its shape, which a module therefore takes too: itself first."""
        if self.form == "complex":
            return [self, *Table("angles", self.width).lookalikes()]
        if self.form in ("half", "angles") and self.width % 4 == 0:
            repeated = Table(
                "full" if self.form == "half" else "full_angles", self.width // 2, or_gain=self.or_gain
            )
            return [self, *repeated.lookalikes()]
        forms = [
            self.form,
            *(["angles_and_gain"] if self.or_gain and self.form in ("full", "batched") else []),
        ]
        pairings = (False, True) if self.form in REPEATED else (False,)
        return [self._replace(form=form, in_pairs=in_pairs) for form in forms for in_pairs in pairings]


@dataclass(frozen=True)
class Feeding:
    """How a module's parent would feed it through its cache."""

    opening: Opening
    # What makes a part causal: the module's "own" rule, its flag on the "first" part alone, or "nothing".
    # Or a mask: the part's "rows" over the keys so far, those as "wide" as the cache, or the "square" so far.
    rule: Literal["own", "first", "nothing", "rows", "wide", "square"]
    whole_table: bool = False  # a rotary table covers the earlier tokens too, and the module slices it
    start: str | None = None  # the parameter that is told how many tokens came before
    positions: str | None = None  # their axes, if they are passed

    @property
    def by_mask(self) -> bool:
        return self.rule in ("rows", "wide", "square")


@dataclass
class Spelling:
    """What probing finds about the form of the arguments."""

    widths: tuple[int, ...] = ()  # of x, then of each source
    sources: list[str] = field(default_factory=list)  # the parameters that take a second sequence
    shape: Shape = field(default_factory=Shape)
    own_grid: Grid | None = None  # of the example, or of the first call if that was no plain sequence
    kept: Kept = field(default_factory=Kept)
    by_position: list[str] = field(default_factory=list)  # if more than the first must go so
    beyond_the_formula: str = ""  # why a fit on a few tokens would prove nothing
    table: Table | None = None
    positions: str | None = None  # their axes, "BL" or "L", if they are passed
    shapes: dict[str, list[str]] = field(default_factory=dict)  # feature → the mask axes that it takes
    numeric: set[str] = field(default_factory=set)  # "mask" or "padding", if it takes 0 and 1 but no booleans
    joined: str | None = None  # if its mask covers a second sequence too: "before" or "after" the tokens
    causal_is_hint: bool = False  # the flag only describes a mask that must come with it
    weights_alone: bool = False  # asked for its weights, it returns no output
    feeding: Feeding | None = None
    capacity: int | None = None  # of its cache, if that holds fewer tokens than the module takes


@dataclass
class Caller:
    """The call form. Roles come from the signature, and probing fills in the spelling."""

    defaults: dict[str, Any]
    roles: Roles
    spelling: Spelling = field(default_factory=Spelling)

    @classmethod
    def of(cls, module: nn.Module, subject: Subject) -> "Caller":
        defaults, roles = parameters_of(module), subject.roles
        assign_users_roles(subject, defaults or [NAMELESS], ROLES)
        assign_named_roles(subject, defaults, {"x": ROLES["x"]})
        if "x" not in roles:
            roles.assign("x", next(iter(defaults), NAMELESS), by_declaration("its first parameter"))
        # Beside a mask for the target, a decoder block's `src_mask` is that of its memory.
        assign_named_roles(subject, defaults, {"mask": names("target_mask")})
        assign_named_roles(subject, defaults, ROLES)
        caller = cls(defaults, roles)
        sources = [roles[role] for role in ("keys", "values") if role in roles]
        sources = sources or [roles[role] for role in ("context",) if role in roles]
        caller.spelling.sources = sources or caller.unnamed()[:2]
        return caller

    def unnamed(self) -> list[str]:
        """Required parameters of unknown role. None will do for a mask or a cache."""
        names = [n for n, d in self.defaults.items() if d is REQUIRED and n not in self.roles.values()]
        return [n for n in names if "mask" not in n and "cache" not in n and not self.roles.is_the_users(n)]

    def require_known_roles(self) -> None:
        if unknown := [name for name in self.unnamed() if name not in self.sources]:
            raise AuditError(
                f"Cannot tell what to pass for {', '.join(unknown)}. Give a real call with --example, "
                f"or name its role with --set role.{unknown[0]}=ROLE."
            )

    @property
    def sources(self) -> list[str]:
        return self.spelling.sources

    @property
    def needs_sources(self) -> bool:
        return any(self.defaults[name] is REQUIRED for name in self.sources)

    @property
    def like_transformers(self) -> bool:
        """Such modules leave causality and windows to the mask that their model builds."""
        return self.roles["x"] == "hidden_states" and self.roles.get("mask") == "attention_mask"

    def arguments(
        self, scene: Scene, conventions: Mapping[str, str], turn: int | None, example: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`turn` chooses among the mask shapes that the module takes. None is the one with the most axes."""
        layout, shape, kept = conventions["layout"], self.spelling.shape, self.spelling.kept
        x = shape.laid_out(scene.x, layout)
        # Beside a grid, a second sequence is (B, S, E).
        sources = [
            from_batch_first(source, layout) if shape.folded else shape.laid_out(source, layout)
            for source in scene.sources
        ] or [x] * len(self.sources) * self.needs_sources
        named = kept.arguments(example, scene, shape.grid(scene.x.shape[1]), x) if kept.names else {}
        others = [*scene.sources, *(named[name] for name in names("context") if named.get(name) is not None)]
        masked = (
            joined(scene, others[0].shape[1], self.spelling.joined)
            if self.spelling.joined and others
            else scene
        )
        given = self.positions(scene) | self.masks(masked, conventions, turn)
        if conventions["causality"] == "optional":
            given["causal"] = scene.causal
        named |= {self.roles[role]: value for role, value in given.items() if role in self.roles}
        named |= {self.roles["x"]: x, **dict(zip(self.sources, sources, strict=False))}
        for name in self.by_position:
            named.setdefault(name, None if (default := self.defaults.get(name)) is REQUIRED else default)
        required = [name for name, default in self.defaults.items() if default is REQUIRED]
        order = [name for name in self.defaults if name in named or name in required]
        return {name: named.get(name) for name in (*self.by_position, *order, *named)}

    @property
    def by_position(self) -> list[str]:
        first = list(self.defaults)[:1] or ([NAMELESS] if self.roles["x"] == NAMELESS else [])
        return self.spelling.by_position or first

    def masks(self, scene: Scene, conventions: Mapping[str, str], turn: int | None) -> dict[str, Tensor]:
        def shaped(tensor: Tensor, feature: str) -> Tensor:
            taken = self.spelling.shapes[feature]
            axes = max(taken, key=len) if turn is None else taken[turn % len(taken)]
            full = tensor.expand(len(scene.x), *tensor.shape[1:])
            forms = {
                "LS": full[0, 0],
                "BLS": full[:, 0],
                "LSB": full[:, 0].movedim(0, -1),
                "BS": full[:, 0, 0],
            }
            return forms.get(axes, full).clone(memory_format=torch.contiguous_format)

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
            found["positions"] = with_axes(steps, spelling.positions, batch)
        return found | self.tables(scene, steps)

    def tables(self, scene: Scene, steps: Tensor) -> dict[str, Any]:
        if (table := self.spelling.table) is None:
            return {}
        angles = Rotary("halves", TABLE_BASE).angles(steps, table.width)
        if table.form in REPEATED:
            angles = angles.repeat_interleave(2, 1) if table.in_pairs else angles.repeat(1, 2)
        if table.form == "batched":
            angles = angles.repeat(len(scene.x), 1, 1)
        cos, sin = angles.cos().to(scene.x.dtype), angles.sin().to(scene.x.dtype)
        whole = {
            "complex": (1j * angles).exp().to(torch.complex64),
            "angles": angles.float(),
            "full_angles": angles.float(),
            "angles_and_gain": (angles.float()[None], 1.0),
            "stacked": torch.stack([cos, sin], -1),
        }
        return {"cos": cos, "sin": sin, "table": whole.get(table.form, (cos, sin))}


def with_axes(steps: Tensor, axes: str, batch: int) -> Tensor:
    return steps.repeat(batch, 1) if axes == "BL" else steps.clone()


def joined(scene: Scene, count: int, side: str) -> Scene:
    """With masks over `count` more tokens. All see those, which see only each other, so no leak is ours."""
    edges = (count, 0) if side == "before" else (0, count)
    others = F.pad(torch.zeros(scene.x.shape[1], dtype=torch.bool), edges, value=True)
    return scene.but(
        mask=None if scene.mask is None else F.pad(scene.mask, edges * 2) | others,
        bias=None if scene.bias is None else F.pad(scene.bias, edges * 2),
        padding=None if scene.padding is None else F.pad(scene.padding, edges, value=True),
    )
