"""A module whose weights are placed and whose architecture is known, so that the oracle can judge it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, assert_within
from attnspec.kinds.attention.oracle import Forward
from attnspec.kinds.mha.calling import CalledModule, Path
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.oracle import Design, Weights, merged, multi_head, project, projections
from attnspec.kinds.mha.storage import ABSENT, Places, indices_of, owner, read


@dataclass(frozen=True)
class Fit:
    """Where a module keeps its weights, and the architecture that it owes."""

    places: Places
    design: Design
    neutral: Tensor  # the values of the parameters that have no place
    cause: str | None = None  # why its outputs differed from that design when it was probed
    scale_source: str = ""  # what an unusual scale follows from


class Formula:
    def __init__(self, subject: CalledModule, fit: Fit) -> None:
        self.subject, self.fit = subject, fit
        self.places, self.design = fit.places, fit.design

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
        values = self.fit.neutral.to(torch.float64, copy=True)
        for role, tensor in weights.items():
            values[self.places[role]] = tensor.double()
        return values

    def __call__(self, case: MhaCase, scene: Scene, weights: Weights) -> Tensor:
        return self.subject(case, scene, self.stored(weights))

    def expect(self, scene: Scene, weights: Weights) -> Bounded:
        return multi_head(scene, weights, self.design).only(self.subject.real(scene))

    def assert_agrees(self, case: MhaCase, scene: Scene, weights: Weights) -> None:
        assert_within(self(case, scene, weights), self.expect(scene, weights))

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
