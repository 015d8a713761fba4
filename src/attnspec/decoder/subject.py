"""A language model as the laws see it: tokens in, logits and a loss out."""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import Returned, invoke, tensors_in
from attnspec.core.compare import Bounded, as_float64
from attnspec.core.errors import Misshapen, Rejected, Undecided
from attnspec.core.modules import ModuleSubject
from attnspec.core.options import Options
from attnspec.core.precision import precision_of
from attnspec.core.signatures import assign_roles, parameters_of
from attnspec.core.trial import subject_code
from attnspec.decoder.cases import DecoderCase
from attnspec.decoder.oracle import mean_loss

TARGETS = {"targets": "targets target labels y target_ids"}
FINEST_FIRST = ("float64", "float32", "float16", "bfloat16")


class Decode(ModuleSubject):
    kind: ClassVar[str] = "decoder"
    choices: ClassVar = {"targets": ("aligned", "shifted_inside"), "logits": ("all", "all_with_targets")}
    declarable = ("vocabulary",)
    features = ("loss",)

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self.targets_parameter = assign_roles(parameters_of(module), TARGETS).get("targets")
        self.vocabulary = 1  # until it is found, only token 0 is safe

    def targets(self, case: DecoderCase) -> Tensor:
        return case.tokens(self.vocabulary, "targets")

    def arguments(self, case: DecoderCase, tokens: Tensor) -> dict[str, Tensor]:
        given = {"tokens": tokens}
        if self.targets_parameter and (case.loss or self.conventions["logits"] == "all_with_targets"):
            given[self.targets_parameter] = self.targets(case)
        return {name: ids.to(self.options.device, copy=True) for name, ids in given.items()}

    def __call__(self, case: DecoderCase, tokens: Tensor) -> list[Tensor]:
        return invoke(self.copy_in(case.dtype), self.arguments(case, tokens), positional=1).tensors

    def logits(self, case: DecoderCase, tokens: Tensor) -> Tensor:
        return as_float64(logits_in(self(case, tokens), tokens))

    def exercise(self, case: DecoderCase) -> None:
        self(case, case.tokens(self.vocabulary))

    def losses(self, case: DecoderCase) -> tuple[Tensor, Bounded]:
        """The loss that it returns, and the one that its logits imply."""
        tokens, targets = case.tokens(self.vocabulary), self.targets(case)
        tensors = self(case, tokens)
        loss = next((tensor for tensor in tensors if tensor.ndim == 0), None)
        if loss is None:
            raise Rejected("it returns no scalar loss")
        logits = logits_in(tensors, tokens)
        coarsest = max(case.torch_dtype, logits.dtype, loss.dtype, key=lambda dtype: precision_of(dtype).u)
        if self.conventions["targets"] == "shifted_inside":
            logits, targets = logits[:, :-1], targets[:, 1:]
        return loss, mean_loss(logits, targets, coarsest)

    def noise(self, case: DecoderCase, tokens: Tensor) -> Tensor:
        """How far rounding moves a logit, measured against a copy in another precision."""
        logits = self.logits(case, tokens)
        last_rounding = precision_of(case.torch_dtype).u * logits.abs()
        for dtype in FINEST_FIRST:
            if dtype != case.dtype:
                with contextlib.suppress(Rejected):
                    moved = (logits - self.logits(case.but(dtype=dtype), tokens)).abs()
                    return (moved + last_rounding).nan_to_num(nan=0.0, posinf=0.0).max()
        raise Undecided(f"its rounding noise can be measured only if it runs in a dtype besides {case.dtype}")

    def influence(self, case: DecoderCase, tokens: Tensor, positions: slice) -> Tensor:
        """The size of the gradient that the logits at `positions` send to each token's embedding, (B, L).

        It is zero where the model has no such gradient to show.
        """
        module, arguments = self.copy_in(case.dtype), self.arguments(case, tokens)
        given, nudges = arguments.pop("tokens"), dict[str, Tensor]()

        def nudge(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
            reads_tokens = any(ids.data_ptr() == given.data_ptr() for ids in tensors_in(inputs))  # or a view
            if not reads_tokens or output.shape[:-1] != given.shape:
                return output
            leaf = nudges[str(len(nudges))] = torch.zeros_like(output, requires_grad=True)
            return output + leaf

        hooks = [m.register_forward_hook(nudge) for m in module.modules() if isinstance(m, nn.Embedding)]
        sizes = torch.zeros(tokens.shape, dtype=torch.float64)
        try:
            with subject_code(), torch.enable_grad():
                result = module(given, **arguments)
            logits = logits_in(tensors_in(result), tokens)[:, positions]
            flow = torch.randn(logits.shape, generator=case.generator("upstream")).to(logits)
            for gradient in Returned([logits], nudges).gradients({0: flow}).values():
                sizes += as_float64(gradient).nan_to_num().abs().amax(-1)
        except Rejected:
            pass  # a model for inference alone is still judged on its outputs
        finally:
            for hook in hooks:
                hook.remove()
        return sizes


def logits_in(tensors: list[Tensor], tokens: Tensor) -> Tensor:
    for tensor in tensors:
        if tensor.shape[:-1] == tokens.shape:
            return tensor
    raise Misshapen(f"it returned no logits of shape [{len(tokens)}, {tokens.shape[1]}, V]")
