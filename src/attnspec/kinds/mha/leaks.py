"""Whether hidden tokens reach an output, and if they do, how or where."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.compare import as_float64
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.faults import FEWEST_WITNESSES
from attnspec.inside.layers import blame, recording
from attnspec.kinds.attention.diagnosis.numeric_faults import NUMERIC_FAULTS
from attnspec.kinds.mha.calls import to_batch_first
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.formula import Formula
from attnspec.kinds.mha.subject import MultiHead

LOUD = 30  # lifts a hidden score over a timid stand-in for -inf, but not over the customary -1e4


def rewritten(module: MultiHead, case: MhaCase, scene: Scene, keys: Tensor, gain: float = 1) -> Scene:
    def rewrite(tokens: Tensor) -> Tensor:
        return (gain * case.normal("fresh", *tokens.shape)).where(keys[..., None], tokens)

    if module.crosses(scene):
        return scene.but(sources=tuple(map(rewrite, scene.sources)))
    return scene.but(x=rewrite(scene.x))


@dataclass(frozen=True)
class Rewrite:
    """A scene before and after some keys are made loud."""

    case: MhaCase
    before: Scene
    after: Scene
    blind: Tensor  # (B, L, 1): the judged outputs from which those keys are hidden

    @classmethod
    def of(cls, module: MultiHead, case: MhaCase, scene: Scene, keys: Tensor) -> "Rewrite":
        blind = ~(module.reachable(scene) & keys[:, None]).any(-1, keepdim=True) & module.real(scene)
        after = rewritten(module, case, scene, keys, 1 if case.dtype == "float16" else LOUD)
        return cls(case, scene, after, blind)

    def leaks(self, module: MultiHead) -> bool:
        return (
            not module.settled(self.case, self.before).only(self.blind).admits(module(self.case, self.after))
        )


def fresh_leaks(module: MultiHead, case: MhaCase) -> Iterator[Rewrite]:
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
    if named := module.formula and fault_of_range(module.formula, case):
        return named
    layers = {first_layer_to_move(module, leak) for leak in leaks}
    return blame(layers.pop()) if len(layers) == 1 else None


def fault_of_range(formula: Formula, case: MhaCase) -> str | None:
    """The named fault that gives the attention's outputs once its hidden keys are loud."""
    subject, suspects, witnesses = formula.subject, list(NUMERIC_FAULTS), 0
    for leak in fresh_leaks(subject, case) if subject.takes(subject.adapt(case)) else ():
        _, weights = formula.inputs(leak.case)
        if (fitting := formula.reproducing(suspects, leak.case, leak.after, weights, leak.blind)) is not None:
            suspects, witnesses = fitting, witnesses + 1
    return suspects[0].diagnosis if suspects and witnesses >= FEWEST_WITNESSES else None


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
