"""A module whose weights are placed and whose architecture is known, so that the oracle can judge it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Violation
from attnspec.core.trial import trial
from attnspec.diagnose.faults import reproduces
from attnspec.kinds.attention.diagnosis.faults import FAULTS, Slip
from attnspec.kinds.attention.diagnosis.option_faults import OPTION_FAULTS
from attnspec.kinds.attention.oracle import Forward
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.oracle import Design, Weights, merged, multi_head, project, projections
from attnspec.kinds.mha.storage import ABSENT, Places, indices_of, owner, read
from attnspec.kinds.mha.subject import MultiHead, Path

# Of a window only the edges: a part of a block may declare one and leave it to the mask of the block.
MODULE_FAULTS = (*FAULTS, *(fault for fault in OPTION_FAULTS if fault.name in ("window", "sinks")))


@dataclass(frozen=True)
class Formula:
    subject: MultiHead
    places: Places
    design: Design
    neutral: Tensor  # the values of the parameters that have no place
    cause: str | None = None  # the named fault that explained its outputs when it was bound

    @property
    def owners(self) -> dict[str, tuple[str, int]]:
        indices = indices_of(self.subject.module)
        return {role: owner(self.places[role], indices) for role in "qkvo" if role in self.places}

    def inputs(self, case: MhaCase) -> tuple[Scene, Weights]:
        def drawn(role: str, place: Tensor) -> Tensor:
            if place.ndim == 2:
                return case.matrix(role, *place.shape)
            return case.normal(role, len(place)) / 2 * (place != ABSENT)

        return self.subject.scene(case), {role: drawn(role, place) for role, place in self.places.items()}

    def stored(self, weights: Weights) -> Tensor:
        values = self.neutral.to(torch.float64, copy=True)
        for role, tensor in weights.items():
            values[self.places[role]] = tensor.double()
        return values

    def __call__(self, case: MhaCase, scene: Scene, weights: Weights) -> Tensor:
        return self.subject(case, scene, self.stored(weights))

    def expect(self, scene: Scene, weights: Weights) -> Bounded:
        return multi_head(scene, weights, self.design).only(self.subject.real(scene))

    def assert_agrees(self, case: MhaCase, scene: Scene, weights: Weights) -> None:
        try:
            assert_within(self(case, scene, weights), self.expect(scene, weights))
        except Violation as violation:
            with trial(case):  # keeps these calls out of the counterexample
                cause = self.cause or self.diagnose(case, scene, weights)
            raise Violation(str(violation), **violation.evidence, diagnosis=cause) from None

    def diagnose(self, case: MhaCase, scene: Scene, weights: Weights) -> str | None:
        """Several faults agree on a tiny case, so a fresh and longer one must confirm the choice."""
        if not (suspects := self.reproducing(MODULE_FAULTS, case, scene, weights)):
            return None
        longer = self.subject.adapt(case.but(seed=case.seed + 1, length=max(8, case.length)))
        confirmed = self.reproducing(suspects, longer, *self.inputs(longer))
        return confirmed[0].diagnosis if confirmed else None

    def reproducing(
        self,
        faults: Sequence[Slip],
        case: MhaCase,
        scene: Scene,
        weights: Weights,
        rows: Tensor | None = None,
    ) -> list[Slip] | None:
        """Those that give the module's wrong output, at least in `rows`. None if it is right there."""
        actual, right = self(case, scene, weights), self.expect(scene, weights)
        right = right if rows is None else right.only(rows)
        if right.admits(actual):
            return None
        inputs = self.design.inputs(scene, projections(scene, weights))
        outputs = ((fault, fault.output(inputs, self.design.conventions)) for fault in faults)
        return [
            fault
            for fault, heads in outputs
            if heads is not None and reproduces(project(merged(heads), weights, "o"), actual, right)
        ]

    def gradients(self, case: MhaCase, scene: Scene, weights: Weights, upstream: Tensor) -> Weights:
        found = self.subject.gradients(case, scene, upstream, self.stored(weights), Path(grad=True))
        return read(found.pop("parameters"), self.places) | found

    def expect_gradients(
        self, case: MhaCase, scene: Scene, weights: Weights, upstream: Tensor
    ) -> dict[str, Bounded]:
        def differentiate(scene: Scene) -> Weights:
            scene = scene.map(lambda tokens: tokens.detach().double().requires_grad_())
            leaves = {role: tensor.detach().double().requires_grad_() for role, tensor in weights.items()}
            with torch.enable_grad():
                inputs = self.design.inputs(scene, projections(scene, leaves))
                output = project(merged(Forward(inputs, self.design.conventions).output), leaves, "o")
                leaves |= scene.tokens
                found = torch.autograd.grad((output * upstream).sum(), list(leaves.values()))
            return dict(zip(leaves, found, strict=True))

        expected = self.subject.within_noise(differentiate, case, scene)
        return expected | {role: expected[role].only(place != ABSENT) for role, place in self.places.items()}
