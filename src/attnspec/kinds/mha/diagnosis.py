"""Why a module fails: the named fault that gives its outputs, or the first layer at which it leaks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.compare import as_float64
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import Diagnoser
from attnspec.diagnose.faults import FEWEST_WITNESSES, Fault, Results, Witness, diagnosis_of, randomness
from attnspec.inside.layers import blame, recording
from attnspec.kinds.attention.diagnosis.faults import Slip
from attnspec.kinds.attention.diagnosis.numeric_faults import NUMERIC_FAULTS
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import to_batch_first
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.declared import attributes
from attnspec.kinds.mha.faults import MODULE_FAULTS
from attnspec.kinds.mha.formula import Formula
from attnspec.kinds.mha.leaks import Rewrite
from attnspec.kinds.mha.oracle import Design, Weights, merged, project, projections
from attnspec.kinds.mha.subject import MultiHead

TELLING_LENGTH = 8  # several faults agree on a shorter scene


class ModuleDiagnoser(Diagnoser[MultiHead, MhaCase]):
    def explain(self, case: MhaCase, boundary: Boundary) -> str | None:
        formula = self.subject.fitted()
        return with_its_window(formula.fit.cause or named_fault(formula, case), self.subject, case)

    def suspects(self, case: MhaCase) -> list[str]:
        module = self.subject
        needs_a_mask = module.may_hide(module.scene(case)) and not (case.looks_inside or case.backward)
        return module.inspect(case).mask_lines() if needs_a_mask and module.limits.allow("sites") else []

    def unsteadiness(self, case: MhaCase) -> str | None:
        def output(seed: int) -> Tensor:
            torch.manual_seed(seed)
            return self.subject(case, self.subject.scene(case))

        return randomness(output)


@dataclass(frozen=True)
class Call:
    scene: Scene
    weights: Weights
    design: Design


def as_faults(slips: Iterable[Slip]) -> list[Fault[Call]]:
    def fault(slip: Slip) -> Fault[Call]:
        def results(call: Call) -> Results:
            inputs = call.design.inputs(call.scene, projections(call.scene, call.weights))
            heads = slip.output(inputs, call.design.conventions)
            return {"output": None if heads is None else project(merged(heads), call.weights, "o")}

        return Fault(slip.diagnosis, results)

    return list(map(fault, slips))


def witness(formula: Formula, case: MhaCase, leak: Rewrite | None = None) -> Witness[Call]:
    """Of a leak, only the outputs that should be blind to it count."""
    scene, weights = formula.inputs(case)
    scene = leak.after if leak else scene
    right = formula.expect(scene, weights)
    results = formula(case, scene, weights), right.only(leak.blind) if leak else right
    return Witness(Call(scene, weights, formula.design), {"output": results})


def named_fault(formula: Formula, case: MhaCase) -> str | None:
    longer = case.but(length=max(TELLING_LENGTH, case.length))
    fresh = (formula.subject.adapt(longer.but(seed=case.seed + n + 1)) for n in range(2 * FEWEST_WITNESSES))
    return diagnosis_of(as_faults(MODULE_FAULTS), [witness(formula, each) for each in (case, *fresh)])


def with_its_window(cause: str | None, module: CalledModule, case: MhaCase) -> str | None:
    """Quote the declaration of a window, if that is what hides some key of the case."""
    declared, (reach, _) = next(attributes(module.module, "window"), None), module.window or (None, None)
    if declared is None or reach is None or case.length <= reach + 1 or "window" in module.options.settings:
        return cause
    quoted = (
        f"The window comes from {declared.reason.text}; --set window=N gives another, "
        "and --set window_edge=by_mask leaves it to the caller's mask."
    )
    return f"{cause} {quoted}" if cause else quoted


def fresh_leaks(module: CalledModule, case: MhaCase) -> Iterator[Rewrite]:
    """In longer scenes, the keys that are hidden from the first or the last query, if they reach it."""
    for step in range(1, 2 * FEWEST_WITNESSES + 1):
        fresh = module.adapt(case.but(seed=case.seed + step, length=case.length + 2 + step))
        scene = module.scene(fresh)
        rewrites = (Rewrite.of(module, fresh, scene, ~module.reachable(scene)[:, row]) for row in (0, -1))
        if leak := next((rewrite for rewrite in rewrites if rewrite.leaks(module)), None):
            yield leak


def leak_cause(module: MultiHead, case: MhaCase, _: Boundary) -> str | None:
    leaks = list(fresh_leaks(module, case))
    if len(leaks) < FEWEST_WITNESSES:
        return None
    witnesses = [witness(module.formula, leak.case, leak) for leak in leaks] if module.formula else []
    if named := diagnosis_of(as_faults(NUMERIC_FAULTS), witnesses):
        return named
    layers = {first_layer_to_move(module, leak) for leak in leaks}
    return with_its_window(blame(layers.pop()) if len(layers) == 1 else None, module, case)


def first_layer_to_move(module: MultiHead, leak: Rewrite) -> str | None:
    """A layer that holds the second sequence moves by right, so none is named if it could be taken for x."""
    case, layout = leak.case, module.conventions["layout"]
    if case.context == case.length:
        return None
    tokens = {"unbatched": (case.length,), "sequence_first": (case.length, case.batch)}

    def outputs(scene: Scene) -> dict[str, Tensor]:
        shape = torch.Size(tokens.get(layout, (case.batch, case.length)))
        with recording(module.copy_in(case.dtype), shape) as found:
            module(case, scene)
        # The module's own output comes last and has no name, and naming it would tell nothing.
        return {n: as_float64(to_batch_first(x, layout)) for n, x in found.items() if not n.startswith("(")}

    moved = outputs(leak.after)
    before = module.within_noise(outputs, case, leak.before, leak.blind) if moved else {}
    return next((name for name in before if name in moved and not before[name].admits(moved[name])), None)
