"""Finds from a module's outputs which weights are which, and which known architecture it has."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attnspec.core.compare import Bounded
from attnspec.core.errors import AuditError, Undecided
from attnspec.core.precision import precision_of
from attnspec.infer.rotary.declared import promise_to_turn
from attnspec.infer.scale import Scales
from attnspec.inside.sites.site import OTHER
from attnspec.inside.weights import weights_of
from attnspec.kinds.attention.diagnosis.faults import FAULTS, ROTARY_FAULTS, Slip
from attnspec.kinds.attention.oracle import Forward
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.declared import declarations
from attnspec.kinds.mha.faults import MODULE_FAULTS
from attnspec.kinds.mha.formula import Fit, Formula
from attnspec.kinds.mha.oracle import (
    Design,
    Norm,
    Rotary,
    Weights,
    merged,
    origins,
    project,
    projections,
)
from attnspec.kinds.mha.storage import (
    Places,
    arrangements,
    bias_of,
    flattened,
    head_shapes,
    indices_of,
    is_matrix,
    read,
    stacks,
)

USUAL_BASES = (1e4, 1e2, 1e3, 5e4, 1e5, 5e5, 1e6, 5e6, 1e7)
USUAL_EPSILONS = (1e-6, 1e-5, float(torch.finfo(torch.float32).eps))
MOST_STARTS = 4  # placements from which the architecture is searched
NO_SINK = -1e4  # its exponential is zero, and every dtype holds it
UNKNOWN = "its output was not held to the formula, since {}. " + OTHER


@dataclass(frozen=True)
class Guess:
    design: Design
    fault: Slip | None = None

    def output(self, scene: Scene, qkv: Weights, weights: Weights) -> Tensor | None:
        inputs, conventions = self.design.inputs(scene, qkv), self.design.conventions
        heads = self.fault.output(inputs, conventions) if self.fault else Forward(inputs, conventions).output
        return None if heads is None else project(merged(heads), weights, "o")


class Search:
    def __init__(self, subject: CalledModule, case: MhaCase) -> None:
        self.subject, self.case = subject, case
        self.indices = indices_of(subject.module)
        parameters = list(weights_of(subject.module).values())
        self.neutral = subject.neutral.clone()
        named = (index for name, index in self.indices.items() if "sink" in name.lower())
        self.sinks = next((index.flatten() for index in named if not is_matrix(index)), None)
        if self.sinks is not None:  # off while the rest is fitted, so that a lone key gets all the weight
            self.neutral[self.sinks] = NO_SINK
        matrices = flattened([torch.full(p.shape, is_matrix(p)) for p in parameters])
        self.values = subject.values.where(matrices, self.neutral)
        self.scene = subject.scene(case)
        self.seen = subject(case, self.scene, self.values).double()
        self.declared_scales: dict[int, Scales] = {}  # by head width
        self.said = {name: subject.declared(name) for name in ("heads", "scale", "rotary_base", "softcap")}

    def fitted(self) -> tuple[Places, Guess]:
        starts = [self.start(places, design) for places, design in self.placements()]
        if not starts:
            raise Undecided(UNKNOWN.format("on one token it is no product of two of its projections"))
        starts.sort(key=lambda start: start[0])
        declared = [start for start in starts if start[2].heads == self.said["heads"]]
        others = [start for start in starts if start[2].heads != self.said["heads"]]
        for _, places, design in declared[:MOST_STARTS] + others[: 3 * MOST_STARTS]:
            if self.confirms(places, guess := Guess(design)):
                return places, guess
        for _, places, design in (declared or others)[:MOST_STARTS]:
            for guess in self.descents(places, design):
                if self.confirms(places, guess):
                    return places, guess
        raise Undecided(UNKNOWN.format("its scores follow no known rule and no named fault"))

    def start(self, places: Places, design: Design) -> tuple[float, Places, Design]:
        weights = read(self.values, places)
        return self.misfit(Guess(design), projections(self.scene, weights), weights), places, design

    def placements(self) -> Iterator[tuple[Places, Design]]:
        """A lone key gets all the weight, whatever the scores, so its output shows v and o alone."""
        subject = self.subject
        lone = self.case.but(batch=1, length=1, context=self.case.context and 1)
        scene = subject.scene(lone)
        seen = subject(lone, scene, self.values).double().flatten()
        tokens = {role: x.flatten() for role, x in origins(scene).items()}
        widths = {role: len(x) for role, x in tokens.items()}
        live = [n for n, index in self.indices.items() if is_matrix(index) and n not in subject.idle]
        p, found = subject.precision(lone.torch_dtype), set()
        common: dict[str, Any] = {"window": subject.window, "softcap": self.said["softcap"]}
        common["table_roundoff"] = precision_of(getattr(torch, subject.own_dtype), "float32").u
        common["float32_products"] = subject.conventions["float32_products"]
        for number, stack in enumerate(stacks(self.indices, live, set(widths.values()), len(seen))):
            rows = self.values[stack.rows[:, : widths["v"]]].double()
            last = self.values[stack.last["o"]].double() if stack.last else torch.eye(len(seen)).double()
            channels, sizes = rows @ tokens["v"], rows.abs() @ tokens["v"].abs()
            bound = (8 * p.u + (widths["v"] + len(last)) * p.u_sum) * sizes.max() * last.abs().sum(0)
            for heads in (count for count in range(1, len(last) + 1) if len(last) % count == 0):
                for kv_heads, shares in head_shapes(len(rows), len(last), heads):
                    groupings = ("blocks", "cycle") if 1 < kv_heads < heads else ("blocks",)
                    for chosen, grouping in product(arrangements(shares, kv_heads), groupings):
                        head = torch.arange(heads)
                        source = head % kv_heads if grouping == "cycle" else head // (heads // kv_heads)
                        value = channels[chosen["v"]].view(kv_heads, -1)[source].flatten() @ last
                        if not Bounded(value, bound).admits(seen):
                            continue
                        key = (number, heads, grouping, *(tuple(chosen[role].tolist()) for role in "qkv"))
                        if key not in found:
                            found.add(key)
                            design = Design(heads=heads, kv_heads=kv_heads, grouping=grouping, **common)
                            scale = self.scales(shares["q"] // heads)[0]
                            yield stack.places(chosen, widths), replace(design, scale=scale)

    def scales(self, width: int) -> list[float | None]:
        """Those that it may be using. None is the usual one."""
        if self.said["scale"]:
            return [self.said["scale"]]
        if width not in self.declared_scales:
            self.declared_scales[width] = Scales(self.subject.module, width)
        scales = self.declared_scales[width]
        return [None if scale == scales.usual else scale for scale in scales.candidates()]

    def misfit(self, guess: Guess, qkv: Weights, weights: Weights) -> float:
        output = guess.output(self.scene, qkv, weights)
        return math.inf if output is None else float(output.dist(self.seen).nan_to_num(math.inf))

    def descents(self, places: Places, design: Design) -> Iterator[Guess]:
        """Change one choice at a time for as long as that helps: first with no fault, then with one."""
        weights = read(self.values, places)
        qkv, misfits = projections(self.scene, weights), dict[Guess, float]()

        def misfit(guess: Guess) -> float:
            if guess not in misfits:
                misfits[guess] = self.misfit(guess, qkv, weights)
            return misfits[guess]

        width = qkv["q"].shape[-1] // design.heads
        turnable = qkv["v"].shape[-1] == qkv["k"].shape[-1]
        for faulty, resumed in ((False, False), (True, True), (True, False)):
            if not resumed:
                guess = Guess(design)
            while True:
                nearby = [replace(guess, design=d) for d in self.variants(guess.design, width)]
                nearby += self.faults(guess, turnable and width % 2 == 0) if faulty else []
                if misfit(best := min(nearby, key=misfit)) >= misfit(guess):
                    break
                yield (guess := best)

    def variants(self, design: Design, width: int) -> Iterator[Design]:
        module = self.subject.module
        yield replace(design, alibi=not design.alibi)
        yield from (replace(design, scale=scale) for scale in self.scales(width))
        epsilons = dict.fromkeys([*declarations(module, "eps"), *USUAL_EPSILONS])
        norms = [Norm(*choice) for choice in product((False, True), (False, True), epsilons)]
        yield from (replace(design, norm=norm) for norm in (None, *norms))
        bases = dict.fromkeys([*declarations(module, "rotary_base"), self.said["rotary_base"], *USUAL_BASES])
        parts = dict.fromkeys(
            [width, width // 2, width // 4, 3 * width // 4, *declarations(module, "rotary_width")]
        )
        rotary = design.rotary or Rotary("halves", self.said["rotary_base"] or USUAL_BASES[0])
        yield replace(design, rotary=None)
        for pairing, part in product(("halves", "neighbours"), parts):
            if 0 < part <= width and part % 2 == 0:
                yield replace(design, rotary=replace(rotary, pairing=pairing, width=part))
        if design.rotary:
            yield from (replace(design, rotary=replace(rotary, base=base)) for base in bases if base)

    def faults(self, guess: Guess, turnable: bool) -> list[Guess]:
        design = guess.design
        found = [Guess(design, fault) for fault in (None, *MODULE_FAULTS)]
        found += [
            Guess(replace(design, alibi=True), fault) for fault in FAULTS if fault.name.startswith("bias")
        ]
        sound = replace(design.rotary or Rotary("halves", USUAL_BASES[0]), turns="qk", flaw=None)
        for pairing, change in product(("halves", "neighbours"), ROTARY_FAULTS.values()) if turnable else ():
            for turns in {"q": "qk"}.get(change.get("turns", ""), [change.get("turns", "qk")]):
                rotary = replace(sound, pairing=pairing, turns=turns, flaw=change.get("flaw"))
                found.append(Guess(replace(design, rotary=rotary)))
        return found

    def confirms(self, places: Places, guess: Guess) -> bool:
        """On new weights whose bound is tight, and on scores large enough to show an unknown cap."""
        formula = Formula(self.subject, Fit(places, guess.design, self.neutral))
        cases = [self.case.but(seed=1)]
        if guess.design.rotary:  # scaled frequencies differ from plain ones only far out
            cases.append(self.subject.adapt(self.case.but(batch=1, length=70)))
        for case in cases:
            scene, weights = formula.inputs(case)
            scene, weights = (
                scene.map(lambda x: 2 * x),
                {role: w for role, w in weights.items() if w.ndim == 2},
            )
            output = guess.output(scene, projections(scene, weights), weights)
            bound = formula.expect(scene, weights).bound
            if guess.fault and output is not None:  # a fault moves errors about, and may enlarge the scores
                bound = bound.where(bound.isfinite(), 0).max() * weights["q"].shape[1] / guess.design.heads
            if output is None or not Bounded(output, bound).admits(formula(case, scene, weights)):
                return False
        return True

    def owed(self, places: Places, guess: Guess) -> Fit:
        """The design that the module owes, and the cause if the one that fits it is another."""
        design, cause = guess.design, guess.fault.diagnosis if guess.fault else None
        subject, source = self.subject, "the setting"
        if not self.said["scale"]:
            scales = Scales(subject.module, places["q"].shape[1] // design.heads)
            used = scales.usual if guess.fault else design.scale or scales.usual  # a fault may replace it
            scale, wrong = scales.owed(used, design.heads)
            source = scale.source
            design, cause = replace(design, scale=scale.value if scale.source else None), cause or wrong
        if rotary := design.rotary:
            flaws = {"turns": rotary.turns.replace("k", "q") if len(rotary.turns) == 1 else rotary.turns}
            shown = (flaws | {"flaw": rotary.flaw}).items()
            cause = next((why for why, change in ROTARY_FAULTS.items() if change.items() <= shown), cause)
            base = rotary.base if subject.caller.spelling.table else self.said["rotary_base"] or rotary.base
            if base != rotary.base and (rotary.width or 4) > 2:
                cause = f"It declares a rotary base of {base:g}, but uses {rotary.base:g}"
                cause += f"; if that is intended, pass --set rotary_base={rotary.base:g}."
            design = replace(design, rotary=replace(rotary, base=base, turns="qk", flaw=None))
        elif subject.conventions["rotary"] == "as_declared" and (
            promise := promise_to_turn(subject.module, "")
        ):
            pairs = places["q"].shape[1] // design.heads // 2
            if pairs and not self.case.context:  # two sequences share no positions
                cause = f"It turns neither q nor k, despite {promise.text}"
                cause += "; if that is intended, pass --set rotary=unused."
                design = replace(design, rotary=Rotary("halves", USUAL_BASES[0], 2 * pairs))
        if (heads := self.said["heads"]) and heads != design.heads:
            if design.kv_heads != design.heads or any(places[role].shape[1] % heads for role in "qv"):
                if "heads" in self.subject.options.settings:
                    raise AuditError(f"heads={heads} does not divide its projections. Set one that does.")
                raise Undecided(
                    f"it declares {heads} heads, but acts as {design.heads}; pass --set heads={design.heads}"
                )
            cause = f"It declares {heads} heads, but splits its channels among {design.heads}"
            cause += f"; if that is intended, pass --set heads={design.heads}."
            design = replace(design, heads=heads, kv_heads=heads, rotary=None)
        if 1 < design.kv_heads < design.heads:
            conventions = self.subject.conventions
            if conventions.setdefault("grouping", design.grouping) != design.grouping:
                cause = f"Its KV heads are shared in the order {design.grouping!r}."
            design = replace(design, grouping=conventions["grouping"])
        if name := self.forgotten_output_projection(places, design):
            cause = f"It never applies {name}, which has the shape of the output projection that it lacks"
            cause += "; if that is intended, pass --set output_projection=unused."
            matrix = self.indices[name]
            places = places | {"o": matrix.T, "o bias": bias_of(name, len(matrix), self.indices)}
        neutral = self.neutral.clone()
        if self.sinks is not None and len(self.sinks) == design.heads:
            neutral[self.sinks] = torch.arange(design.heads) % 8 / 2 - 1.25  # near the scores, in any dtype
            design = replace(design, sinks=tuple(neutral[self.sinks].tolist()))
        return Fit(places, design, neutral, cause, source)

    def forgotten_output_projection(self, places: Places, design: Design) -> str | None:
        if "o" in places or self.subject.conventions["output_projection"] == "unused":
            return None
        joined = places["v"].shape[1] // design.kv_heads * design.heads
        return next(
            (name for name in self.subject.idle if self.indices[name].shape == (joined, joined)), None
        )
