"""What diagnosis needs to know about a multi-head module."""

import torch
from torch import Tensor

from attnspec.diagnose.diagnoser import Diagnoser
from attnspec.diagnose.faults import randomness
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.subject import MultiHead


class ModuleDiagnoser(Diagnoser[MultiHead, MhaCase]):
    def unsteadiness(self, case: MhaCase) -> str | None:
        def output(seed: int) -> Tensor:
            torch.manual_seed(seed)
            return self.subject(case, self.subject.scene(case))

        return randomness(output)
