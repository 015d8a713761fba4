"""Tells a sigmoid loss, however faulty, from a loss of another family, by how its value responds."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from attnspec.infer.attempt import attempt
from attnspec.kinds.siglip.cases import Batch, SiglipCase
from attnspec.kinds.siglip.subject import Loss

POINTS = 33  # of a sweep
# Each of a hinge's corners shows in three third differences, and a sweep meets two at most.
MOST_AT_CORNERS = 6
ROUNDINGS = 64  # of its largest value, in a third difference: eight terms, each a few roundings off
ALIKE = 0.02  # room for two results in bfloat16, and far below what parts two families


def value(loss: Loss, case: SiglipCase, batch: Batch) -> float | None:
    return attempt(lambda: float(loss(batch).loss), case).value


def sweep(loss: Loss, case: SiglipCase, batches: Iterable[Batch]) -> Tensor | None:
    values = [value(loss, case, batch) for batch in batches]
    return None if None in values else torch.tensor(values, dtype=torch.float64)


def is_smoothly_bent(curve: Tensor | None, case: SiglipCase) -> bool:
    """A sigmoid bends everywhere. Lines, squares and hinges have no third difference, except at a corner."""
    if curve is None:
        return False
    noise = ROUNDINGS * max(torch.finfo(case.torch_dtype).eps, torch.finfo(torch.float32).eps)
    return int((curve.diff(n=3).abs() > noise * curve.abs().max()).sum()) > MOST_AT_CORNERS


def against_the_bias(loss: Loss, case: SiglipCase) -> Tensor | None:
    """Orthonormal matched rows have only two logits."""
    batch = loss.batch(case := case.but(rows="axes", lengths="unit"))
    biases = torch.linspace(-6, 4, POINTS, dtype=batch.bias.dtype)
    return sweep(loss, case, (batch.but(bias=bias) for bias in biases))


def against_the_cosine(loss: Loss, case: SiglipCase, temperature: float) -> Tensor | None:
    """For a single pair, to which a softmax loss gives 0 whatever the cosine."""
    batch = loss.batch(case := case.but(n=1, rows="axes", lengths="unit", bias=0.0))
    batch = batch.but(temperature=torch.full_like(batch.temperature, temperature))
    across = batch.x.roll(1, -1)
    cosines = torch.linspace(-1, 1, POINTS).tolist()
    return sweep(loss, case, (batch.but(y=c * batch.x + math.sqrt(1 - c * c) * across) for c in cosines))


def is_like_a_sigmoid_loss(loss: Loss, case: SiglipCase) -> bool:
    """One slip may spoil its response to the bias or to a pair's cosine, but hardly both."""
    curve = against_the_bias(loss, case) if "bias" in loss.slots else None
    if curve is not None and (is_smoothly_bent(curve, case) or not curve.isfinite().all()):
        return True  # a loss that is not finite shows nothing of another family
    for temperature in (10.0, math.log(10)):
        curve = against_the_cosine(loss, case, temperature)
        # A distance bends too, but the other way.
        if (
            curve is not None
            and is_smoothly_bent(curve, case)
            and curve[0] + curve[-1] > 2 * curve[POINTS // 2]
        ):
            return True
    return False


def softmax_family(loss: Loss, case: SiglipCase) -> str | None:
    """If all rows are alike, a softmax loss is the logarithm of its candidates, whatever its scalars."""

    def with_rows_alike(n: int) -> float:
        batch = loss.batch(sized := case.but(n=n, rows="axes", lengths="unit"))
        rows = batch.x[:1].repeat(n, 1)
        return value(loss, sized, batch.but(x=rows, y=rows)) or math.nan

    few, many = 2, 32
    growth = with_rows_alike(many) / with_rows_alike(few)

    def chooses_among(candidates: Callable[[int], int]) -> bool:
        of_a_mean = math.log(candidates(many)) / math.log(candidates(few))
        return any(math.isclose(growth, one, rel_tol=ALIKE) for one in (of_a_mean, of_a_mean * many / few))

    if chooses_among(lambda n: 2 * n - 1):
        return "NT-Xent, a softmax over the rows of both towers"
    if not chooses_among(lambda n: n):
        return None
    if is_symmetric(loss, case):
        return "CLIP's symmetric softmax loss"
    return "InfoNCE, a softmax in one direction"


def is_symmetric(loss: Loss, case: SiglipCase) -> bool:
    """With all rows of one tower alike, one direction's softmax is flat and the other's is not."""
    batch = loss.batch(case := case.but(rows="axes", lengths="unit"))
    alike, spread = batch.x[:1].repeat(case.n, 1), batch.y
    both = sweep(loss, case, [batch.but(x=alike, y=spread), batch.but(x=spread, y=alike)])
    return both is not None and math.isclose(both[0], both[1], rel_tol=ALIKE)


def other_family(loss: Loss, case: SiglipCase) -> str | None:
    """What it seems to be, unless that is a sigmoid loss."""
    if is_like_a_sigmoid_loss(loss, case):
        return None
    return softmax_family(loss, case) or "another sort of loss, with no sigmoid of each pair's logit"
