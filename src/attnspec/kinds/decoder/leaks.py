"""Whether some tokens reach some logits, by their values or by their gradients."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.compare import as_float64
from attnspec.core.errors import Violation
from attnspec.core.trial import compared
from attnspec.infer.attempt import attempt
from attnspec.inside.copies import copy_of
from attnspec.inside.layers import blame, recording
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.layers import first_layer_to_move, outputs_of
from attnspec.kinds.decoder.subject import Decode

SCALES = (1.1, 1.3, 1.7, 1.9)  # of the upstream gradient; each rounds the backward pass anew


class GradientLeak(Violation):
    """The tokens at `hidden` reach the logits at `watched`, too faintly for the values to show it."""

    def __init__(
        self, message: str, inputs: Inputs, hidden: Tensor, watched: Tensor, **evidence: Any
    ) -> None:
        super().__init__(message, **evidence)
        self.inputs, self.hidden, self.watched = inputs, hidden, watched


def gradient_to(
    model: Decode,
    case: DecoderCase,
    inputs: Inputs,
    hidden: Tensor,
    watched: Tensor,
    *,
    module: nn.Module | None = None,
    layer: str | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The gradient that the logits, or a layer's outputs, at `watched` send to the embeddings at `hidden`.

    It is zero where the model has no such gradient to show.
    """
    module, nudges = model.ready(case, module), dict[str, Tensor]()
    zero = torch.zeros((), dtype=torch.float64)
    if "cache" not in model.roles and model.limits.allow("cache"):
        module = copy_of(module)  # a cache inside it would keep hold of the graph

    def nudge(_: nn.Module, given: tuple[Any, ...], output: Tensor) -> Tensor:
        if nudges or not any(ids.cpu().equal(inputs.tokens) for ids in tensors_in(given)):
            return output
        nudges["embedding"] = torch.zeros_like(output, requires_grad=True)
        return output + nudges["embedding"]

    def gradient() -> Tensor:
        result = model.call(case, inputs, module, grad=True)
        output = layers.get(layer) if layer else result.logits(*inputs.tokens.shape)
        if not nudges or output is None:
            return zero
        flow = torch.randn(output.shape, generator=case.generator("upstream")) * watched[..., None]
        found = Returned([output], nudges).gradients({0: (scale * flow).to(output)})["embedding"]
        return as_float64(found)[hidden].nan_to_num(0, 0, 0) / scale

    with contextlib.ExitStack() as hooks:
        for part in module.modules():
            if isinstance(part, nn.Embedding):
                hooks.enter_context(part.register_forward_hook(nudge))
        layers = hooks.enter_context(recording(module, inputs.tokens.shape)) if layer else {}
        # A backward pass that breaks is for decoder.gradients to report.
        return attempt(gradient).otherwise(zero)


def steady_gradient(
    model: Decode,
    case: DecoderCase,
    inputs: Inputs,
    hidden: Tensor,
    watched: Tensor,
    layer: str | None = None,
) -> float:
    """The size of that gradient, or 0 if it is what rounding left of terms that cancel."""
    gradient = gradient_to(model, case, inputs, hidden, watched, layer=layer)
    if not gradient.any():
        return 0.0
    again = (
        gradient_to(model, case, inputs, hidden, watched, layer=layer, module=module, scale=scale)
        for scale in SCALES
        for module in model.neighbours(case)
    )
    steady = all((other - gradient).norm() < gradient.norm() / 2 for other in again)
    return float(gradient.abs().max()) if steady else 0.0


def assert_blind(
    model: Decode, case: DecoderCase, inputs: Inputs, hidden: Tensor, watched: Tensor, source: str
) -> None:
    """The tokens at `hidden` must not reach the logits at `watched`. Both are (B, L)."""
    watched = watched & inputs.is_real()
    if not (hidden.any() and watched.any()):
        compared(False)
        return
    rewritten = model.rewritten(case, inputs, hidden)
    before, after = model.logits(case, inputs), model.logits(case, rewritten)
    try:
        model.assert_same(case, after, before, inputs, watched, "logits")
    except Violation as violation:
        layer = first_layer_to_move(model, case, inputs, rewritten, watched)
        message = f"with {source} rewritten, {violation}"
        raise Violation(message, **violation.evidence, diagnosis=blame(layer)) from None
    if size := steady_gradient(model, case, inputs, hidden, watched):
        layers = outputs_of(model, case, inputs)
        layer = next((n for n in layers if steady_gradient(model, case, inputs, hidden, watched, n)), None)
        faint = f"The leak lies below the rounding noise, and only a gradient shows it. {blame(layer) or ''}"
        message = f"the logits send a gradient of {size:.2g} to {source}"
        raise GradientLeak(message, inputs, hidden, watched, diagnosis=faint.strip())
