"""A one-block decoder, from three tokens to their loss. Every weight matrix is applied as x @ w."""

from collections.abc import Iterator
from typing import Any

from sympy import Matrix, Max, Rational, exp, eye, log

from .attention import attend, causal_mask
from .trace import Trace


def predict(tokens: list[int], parameters: dict[str, Matrix]) -> dict[str, Any]:
    """Every step from the tokens to the logits."""
    length = len(tokens)
    embedded = parameters["token_embedding"][tokens, :] + parameters["position_embedding"][:length, :]
    q, k, v = (embedded * parameters[name] for name in ("wq", "wk", "wv"))
    attention = attend(q, k, v, causal_mask(length))
    residual = embedded + attention["output"]
    feed_forward = (residual * parameters["w_up"]).applyfunc(lambda a: Max(a, 0)) * parameters["w_down"]
    hidden = residual + feed_forward
    return {
        "embedded": embedded,
        "q": q,
        "k": k,
        "v": v,
        "scores": attention["scores"],
        "weights": attention["weights"],
        "retrieved": attention["output"],
        "residual": residual,
        "feed_forward": feed_forward,
        "hidden": hidden,
        "logits": hidden * parameters["head"],
    }


def cross_entropy(logits: Matrix, targets: list[int]) -> dict[str, Any]:
    """Every step from the logits to the mean loss."""
    totals = [sum(exp(logit) for logit in row) for row in logits.tolist()]
    probabilities = Matrix(*logits.shape, lambda i, j: exp(logits[i, j]) / totals[i])
    losses = [log(totals[i]) - logits[i, target] for i, target in enumerate(targets)]
    return {
        "probabilities": probabilities,
        "target_probabilities": [probabilities[i, target] for i, target in enumerate(targets)],
        "losses": losses,
        "loss": sum(losses) / len(losses),
    }


def traces() -> Iterator[Trace]:
    half = Rational(1, 2)
    tokens, targets, changed_targets = [0, 1, 2], [1, 2, 0], [1, 2, 1]
    parameters = {
        "token_embedding": Matrix([[1, 0], [0, half], [half, half]]),
        "position_embedding": Matrix([[0, 0], [0, half], [half, half]]),
        "wq": Matrix([[1], [0]]),
        "wk": Matrix([[log(2)], [0]]),
        "wv": eye(2),
        "w_up": eye(2),
        "w_down": half * eye(2),
        "head": Matrix([[1, 0, -1], [0, 1, -1]]),
    }
    steps = predict(tokens, parameters)
    steps |= cross_entropy(steps["logits"], targets)
    changed = cross_entropy(steps["logits"], changed_targets)
    steps |= {
        "changed_losses": changed["losses"],
        "changed_loss": changed["loss"],
        "rise": changed["loss"] - steps["loss"],
    }
    yield Trace(
        "decoder",
        "decoder",
        "Targets are already shifted. The changed last target has a logit 3/10 lower: the mean rises 1/10.",
        inputs={"tokens": tokens, "targets": targets, "changed_targets": changed_targets, **parameters},
        steps=steps,
    )
