"""Whether hidden tokens reach an output."""

from dataclasses import dataclass

from torch import Tensor

from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import MhaCase, Scene

LOUD = 30  # lifts a hidden score over a timid stand-in for -inf, but not over the customary -1e4


def rewritten(module: CalledModule, case: MhaCase, scene: Scene, keys: Tensor, gain: float = 1) -> Scene:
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
    def of(cls, module: CalledModule, case: MhaCase, scene: Scene, keys: Tensor) -> "Rewrite":
        blind = ~(module.reachable(scene) & keys[:, None]).any(-1, keepdim=True) & module.real(scene)
        after = rewritten(module, case, scene, keys, 1 if case.dtype == "float16" else LOUD)
        return cls(case, scene, after, blind)

    def leaks(self, module: CalledModule) -> bool:
        return (
            not module.settled(self.case, self.before).only(self.blind).admits(module(self.case, self.after))
        )
