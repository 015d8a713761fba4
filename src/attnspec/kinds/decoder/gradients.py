"""The gradient of a model's weights, beside the slope that moving those weights shows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import Returned
from attnspec.core.compare import Bounded, as_float64
from attnspec.core.contract import Offer
from attnspec.core.errors import Violation
from attnspec.core.reasons import absent, gap
from attnspec.infer.attempt import attempt, refusal
from attnspec.inside.copies import copy_of
from attnspec.inside.slopes import NOT_THE_SLOPE, slope_of
from attnspec.inside.weights import weights_of
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.loss import labelled, returned_loss
from attnspec.kinds.decoder.signature import FORBIDDEN, comparable
from attnspec.kinds.decoder.subject import Decode


class WrongGradient(Violation):
    """Holds what a script needs to measure the same slope."""

    def __init__(
        self, message: str, upstream: Tensor, direction: str = "", allowed: float = math.inf
    ) -> None:
        super().__init__(
            message,
            diagnosis=f"{NOT_THE_SLOPE} If that is intended, pass --set without=gradients.",
        )
        self.upstream, self.direction, self.allowed = upstream, direction, allowed


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights_of(module).items() if weight.requires_grad}


def as_trained(model: Decode, case: DecoderCase) -> DecoderCase:
    """A path that only eval mode takes need have no backward pass."""
    return case.but(training=model.limits.allow("training"))


def inputs_of(model: Decode, case: DecoderCase) -> Inputs:
    return labelled(model, case, "targets") if case.loss else model.inputs(case)


def output_of(model: Decode, case: DecoderCase, module: nn.Module, *, grad: bool) -> Tensor:
    """The loss if the case has targets, and otherwise the logits."""
    inputs = inputs_of(model, case)
    result = model.call(case, inputs, module, grad=grad)
    with torch.set_grad_enabled(grad):
        return returned_loss(result) if case.loss else result.logits(*inputs.tokens.shape, or_last=True)


def backward(model: Decode, case: DecoderCase) -> tuple[Tensor, dict[str, Tensor]]:
    """A random gradient of the output, and those that it sends to the weights."""
    case = as_trained(model, case)
    module = copy_of(model.copy_in(case.dtype)).train(case.training)
    output = output_of(model, case, module, grad=True)
    upstream = (
        torch.randn(output.shape, generator=case.generator("upstream")) if output.ndim else torch.ones(())
    )
    upstream = (upstream * (comparable(output) > FORBIDDEN)).to(output)
    gradients = Returned([output], trainable(module)).gradients({0: upstream})
    return as_float64(upstream), {name: gradient.to_dense() for name, gradient in gradients.items()}


def direction(case: DecoderCase, weights: dict[str, Tensor], purpose: str) -> Iterator[tuple[str, Tensor]]:
    for name, weight in weights.items():
        size = weight.detach().cpu().float().square().mean().sqrt()
        yield name, size * torch.randn(weight.shape, generator=case.generator(f"{purpose} {name}"))


def slopes(
    model: Decode, case: DecoderCase, upstream: Tensor, gradients: dict[str, Tensor], purpose: str
) -> tuple[Tensor, Bounded]:
    """Along one random direction of the weights: the slope by the gradients, and by finite differences."""
    case, own = as_trained(model, case), model.copy_in(case.dtype)
    moves = dict(direction(case, trainable(own), purpose))

    def value_at(step: float) -> Tensor:
        module = copy_of(own).train(case.training)
        for name, weight in trainable(module).items():
            weight.detach().add_((step * moves[name]).to(weight))
        return (comparable(output_of(model, case, module, grad=False)) * upstream).sum()

    claimed = torch.stack([(as_float64(gradients[name]) * move).sum() for name, move in moves.items()]).sum()
    return claimed, slope_of(value_at, model.noise(case, model.inputs(case)) * upstream.norm())


def find_training(model: Decode, case: DecoderCase) -> None:
    """Some models compute their loss whenever they train, and so need targets then."""
    model.offers.append(Offer("training mode", "training", "decoder.causality", certain=True))
    outcome = attempt(lambda: model.exercise(case), case) if model.limits.allow("training") else None
    if outcome and outcome.refusal and "targets" in model.roles:
        model.trains_on_targets = True
        outcome = attempt(lambda: model.exercise(case), case)
    if outcome and outcome.refusal:
        model.limits.refuse("training", because=outcome.refusal)
    elif outcome and outcome.violation:
        step = "a wrapper that returns them would settle it"
        model.limits.refuse("training", because=gap(f"while it trains, {outcome.violation}; {step}"))


def find_gradients(model: Decode, case: DecoderCase) -> None:
    def has_a_graph() -> bool:
        trained = as_trained(model, case)
        module = copy_of(model.copy_in(case.dtype)).train(trained.training)
        return output_of(model, trained, module, grad=True).requires_grad

    if not model.limits.allow("gradients"):
        return
    if not trainable(model.module) or attempt(has_a_graph, case).value is False:
        model.limits.refuse("gradients", because=absent("its logits require no gradient"))
        return
    model.offers.append(Offer("its backward pass", "gradients", "decoder.gradients", certain=True))
    if reason := refusal(model, case):
        model.limits.refuse("gradients", because=reason)
