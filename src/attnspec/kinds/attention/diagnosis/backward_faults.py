"""Named faults of a handwritten backward pass, each made by feeding the oracle's a wrong intermediate."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from attnspec.kinds.attention.oracle import Backward, Forward, Upstream

WrongWay = Callable[[Forward, Upstream], dict[str, Tensor]]


def altered(forward: Forward, **intermediates: Any) -> Forward:
    forward = copy.copy(forward)
    vars(forward).update(intermediates)
    return forward


def with_row_term(forward: Forward, upstream: Upstream, term: Tensor | float) -> dict[str, Tensor]:
    """Gradients with `term` for Σ dO·O. The gradient of the log-sum-exp enters at the same place."""
    right = Backward(forward, upstream)
    return Backward(forward, replace(upstream, lse=right.d_lse + right.mean - term)).gradients


def recomputed(faulty: Forward, saved: Forward | None, upstream: Upstream) -> dict[str, Tensor]:
    """The gradients of `faulty`, which may take its row sums and output from a `saved` pass."""
    if saved is None:
        return Backward(faulty, upstream).gradients
    weights = (faulty.shifted + faulty.peak - saved.lse).exp() * faulty.visible
    return with_row_term(altered(faulty, weights=weights), upstream, Backward(saved, upstream).mean)


def averaged(*names: str, over: Callable[[Forward, Tensor], float]) -> WrongWay:
    def gradients(f: Forward, upstream: Upstream) -> dict[str, Tensor]:
        return {name: x / over(f, x) for name, x in Backward(f, upstream).gradients.items() if name in names}

    return gradients


def rounded_weights(f: Forward, upstream: Upstream) -> dict[str, Tensor]:
    coarse = altered(f, weights=f.weights.bfloat16().double())
    return with_row_term(coarse, upstream, Backward(f, upstream).mean)


BACKWARD_FAULTS: dict[str, WrongWay] = {
    "The gradient of the softmax lacks its row term, Σ dO·O.": lambda f, up: with_row_term(f, up, 0.0),
    "The gradient that flows into the log-sum-exp is dropped.": (
        lambda f, up: Backward(f, replace(up, lse=None)).gradients
    ),
    "The gradient skips the derivative of the cap.": (
        lambda f, up: Backward(altered(f, inputs=f.inputs.but(softcap=None)), up).gradients
    ),
    "Shared heads get the mean of their group's gradients, not the sum.": averaged(
        "k", "v", over=lambda f, _: len(f.kv_head) / f.kv_heads
    ),
    "A broadcast bias gets the mean of its gradients, not the sum.": averaged(
        "bias", over=lambda f, gradient: f.weights.numel() / gradient.numel()
    ),
    "In the backward pass, the weights pass through bfloat16.": rounded_weights,
}
