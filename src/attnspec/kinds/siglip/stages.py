"""The values that a right loss passes through, in the usual orders of its steps."""

from collections.abc import Mapping

from attnspec.diagnose.lines.stages import Stages
from attnspec.kinds.siglip.cases import Batch
from attnspec.kinds.siglip.oracle import Exact, softplus


def stages_of(batch: Batch, conventions: Mapping[str, str]) -> Stages:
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
    unfinished = (exact.cosines, exact.t * exact.cosines, exact.cosines + exact.bias)
    premature = [unfinished[-1], *(sign * exact.labels * logits for logits in unfinished for sign in (1, -1))]
    factors = [float(exact.t), exact.n, -exact.n, -1]
    return Stages([batch.x, batch.y], values, [exact.matches.bool()], factors, premature)
