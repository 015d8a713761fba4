"""A multi-head module as the laws see it: tokens and four matrices in, tokens out."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from attnspec.attention.signature import OPTIONS
from attnspec.core.autodiff import invoke
from attnspec.core.compare import Bounded
from attnspec.core.errors import Misshapen, Undecided
from attnspec.core.modules import ModuleSubject
from attnspec.core.options import Options
from attnspec.core.signatures import assign_roles, parameters_of
from attnspec.mha.cases import MhaCase
from attnspec.mha.oracle import Weights, multi_head


class Block(NamedTuple):
    """E rows of a parameter, which hold one matrix as `nn.Linear` does."""

    parameter: str
    start: int


class MultiHead(ModuleSubject):
    kind: ClassVar[str] = "mha"
    choices: ClassVar = {"causality": ("optional", "always", "never")}
    declarable = ("heads",)
    features = ("causal", "non_causal")

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self.causal_flag = assign_roles(parameters_of(module), {"causal": OPTIONS["causal"]}).get("causal")
        self.width = min((p.shape[1] for p in self.module.parameters() if p.ndim == 2), default=1)
        self.heads = 1
        self.blocks: Sequence[Block] = ()  # where q, k, v and o go; empty until they are placed
        self.unplaced = ""  # why they could not be

    @property
    def fused(self) -> bool:
        return len({block.parameter for block in self.placed()}) < len(Weights._fields)

    def placed(self) -> Sequence[Block]:
        if not self.blocks:
            raise Undecided(f"its weights could not be placed: {self.unplaced}")
        return self.blocks

    def __call__(self, case: MhaCase, x: Tensor, weights: Weights) -> Tensor:
        module = self.copy_in(case.dtype)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.zero_()
            for (name, start), matrix in zip(self.placed(), weights, strict=True):
                module.get_parameter(name)[start : start + self.width] = matrix.T
        return self.forward(case, x)

    def forward(self, case: MhaCase, x: Tensor) -> Tensor:
        arguments: dict[str, Any] = {"x": x.to(self.options.device, copy=True)}
        if self.causal_flag:
            arguments[self.causal_flag] = case.causal
        tensors = invoke(self.copy_in(case.dtype), arguments, positional=1).tensors
        if not tensors or tensors[0].shape != x.shape:
            raise Misshapen(f"it returned no output of shape {list(x.shape)}")
        return tensors[0].cpu()

    def inputs(self, case: MhaCase) -> tuple[Tensor, Weights]:
        return case.tokens(self.width), case.weights(self.width)

    def expect(self, case: MhaCase, x: Tensor, weights: Weights) -> Bounded:
        return multi_head(x, weights, self.heads, case.causal)

    def exercise(self, case: MhaCase) -> None:
        self.forward(case, case.tokens(self.width))
