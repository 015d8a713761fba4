"""The values that a right loss passes through, in the usual orders of its steps."""

from collections.abc import Mapping

from torch import Tensor

from attnspec.diagnose.lines.stages import Stages
from attnspec.kinds.siglip.cases import Batch
from attnspec.kinds.siglip.oracle import Exact, softplus


def backward_values(exact: Exact) -> list[Tensor]:
    slopes, gradients = exact.wrongness.sigmoid(), exact.gradients()
    values = [
        slopes,
        *gradients.values(),
        exact.x.pull_back(gradients["x"]),
        exact.y.pull_back(gradients["y"]),
    ]
    for d_logits in (exact.labels * slopes, -exact.labels * slopes, -exact.labels * slopes / exact.n):
        values += [d_logits, exact.t * d_logits, d_logits * exact.cosines, (d_logits * exact.cosines).sum()]
        values += [d_logits @ exact.y.unit, d_logits.T @ exact.x.unit]
    return values


def stages_of(batch: Batch, conventions: Mapping[str, str], upstream: float | None) -> Stages:
    exact = Exact(batch, conventions, slice(None), slice(None))
    values = [exact.cosines, exact.t * exact.cosines, exact.logits, exact.loss]
    for tower in (exact.x, exact.y):
        squares = (tower.unit * tower.length).square()
        values += [squares, tower.length.square(), tower.length, tower.unit, exact.t * tower.unit]
    values += [exact.wrongness.exp(), 1 + exact.wrongness.exp(), (-exact.wrongness).sigmoid()]
    # The terms may be summed as logarithms of probabilities, and the sign changed at any point.
    signed = [exact.logits, exact.wrongness, softplus(exact.logits), softplus(-exact.logits)]
    for terms in (exact.terms, exact.terms / exact.n):
        signed += [terms, terms.sum(0), terms.sum(1)]
    values += [sign * value for value in (*signed, exact.terms.sum()) for sign in (1, -1)]
    if upstream is not None:
        values += [factor * value for value in backward_values(exact) for factor in (1, upstream)]
    unfinished = (exact.cosines, exact.t * exact.cosines, exact.cosines + exact.bias)
    premature = [unfinished[-1], *(sign * exact.labels * logits for logits in unfinished for sign in (1, -1))]
    factors = [float(exact.t), exact.n, -exact.n, -1]
    return Stages([batch.x, batch.y], values, [exact.matches.bool()], factors, premature)
