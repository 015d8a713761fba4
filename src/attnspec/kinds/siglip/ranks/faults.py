"""Names the usual faults of a loss across ranks, when one of them gives the numbers that were seen."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, as_float64, assert_within
from attnspec.core.errors import Violation
from attnspec.infer.attempt import attempt
from attnspec.kinds.siglip.cases import SiglipCase
from attnspec.kinds.siglip.oracle import softplus
from attnspec.kinds.siglip.ranks.loss import RankedLoss

LOCAL = "Each rank has local negatives only."
TWICE = "Each rank has a block counted twice."
STUCK = "Every hop brings the same neighbour's rows, so the other ranks' never arrive."
LABELLED = "The diagonal of every block is labelled as matching."
DETACHED = "There is no gradient through the exchange."
ASTRAY = "The gradients of the exchanged rows reach the wrong rank."
FACTOR = "It is off by a factor of the world size."
# A tiny case fits several faults by chance. This one tells them apart.
TELLING = {"n": 3, "width": 8, "rows": "normal", "lengths": "unit", "t": 3.0, "bias": -1.0, "seed": 0}


class RanksDisagree(Violation):
    """Every rank answered, but together they do not give what one process does."""


def assert_like_one_process(loss: RankedLoss, case: SiglipCase) -> None:
    expected, actual = loss.expect_on_ranks(case), loss.on_ranks(case)
    try:
        for name in loss.wrt(case) or ["loss"]:
            what = "the mean loss" if name == "loss" else f"d{name}"
            assert_within(actual[name], expected[name], f"on {loss.world_size} ranks, {what}")
    except Violation as violation:
        diagnosis = attempt(lambda: only_fitting(loss, case, actual)).value
        raise RanksDisagree(str(violation), **violation.evidence, diagnosis=diagnosis) from violation


def only_fitting(loss: RankedLoss, case: SiglipCase, actual: dict[str, Tensor]) -> str | None:
    telling = loss.adapt(case.but(**TELLING))
    faults = fitting(loss, case, actual) & fitting(loss, telling, loss.on_ranks(telling))
    return faults.pop() if len(faults) == 1 else None


def fitting(loss: RankedLoss, case: SiglipCase, actual: dict[str, Tensor]) -> set[str]:
    """The faults that explain every result. None does if the results are right."""
    expected, size = loss.expect_on_ranks(case), loss.world_size

    def scaled(name: str, *factors: float) -> bool:
        return any(expected[name].admits(actual[name] * factor) for factor in factors)

    if all(scaled(name, 1) for name in actual):
        return set()
    faults = {FACTOR} if all(scaled(name, 1, size, 1 / size) for name in actual) else set()
    for fault, wrong in faulty_results(loss, case):
        most = max(2, size - 1) if fault == STUCK else 2  # times that a pair counts, and so its error
        if all(Bounded(wrong[name], most * expected[name].bound).admits(actual[name]) for name in actual):
            faults.add(fault)
    return faults


@torch.enable_grad()
def faulty_results(loss: RankedLoss, case: SiglipCase) -> Iterator[tuple[str, dict[str, Tensor]]]:
    leaves = {name: as_float64(value).requires_grad_() for name, value in vars(loss.joined(case)).items()}
    x, y, t = leaves["x"], leaves["y"], leaves["temperature"]
    if loss.conventions["normalisation"] == "inside":
        x, y = (rows / rows.norm(dim=-1, keepdim=True) for rows in (x, y))
    t = t.exp() if loss.conventions["temperature"] == "log" else t
    owner = torch.arange(len(x)) // case.n
    hops, labels = (owner[:, None] - owner) % loss.world_size, 2 * torch.eye(len(x)) - 1

    def total(where: Tensor, x: Tensor = x, y: Tensor = y, labels: Tensor | int = labels) -> Tensor:
        return softplus(-labels * (t * x @ y.T + leaves["bias"]))[where].sum() / len(x)

    def misdelivered(rows: Tensor, ranks: int) -> Tensor:
        """The same values, whose gradients go to the rank that many places on."""
        moved = rows.roll(-ranks * case.n, 0)
        return rows.detach() + (moved - moved.detach())

    def astray(times: int) -> list[Tensor]:
        """Either tower travels. Its gradient stays where it arrived, or goes as far again."""
        return [
            own + sum(total(hops == hop, y=misdelivered(y, times * hop)) for hop in away),
            own + sum(total(hops == hop, x=misdelivered(x, -times * hop)) for hop in away),
        ]

    away = range(1, loss.world_size)
    own, others = total(hops == 0), hops > 0
    right = own + total(others)
    cut = [(x, y.detach()), (x.detach(), y), (x.detach(), y.detach())]
    for fault, value in [
        (LOCAL, own),
        (
            LABELLED,
            total(hops >= 0, labels=(2 * torch.eye(case.n) - 1).tile(loss.world_size, loss.world_size)),
        ),
        (TWICE, right + total(hops == 0, labels=-1)),
        *((TWICE, right + total(hops == hop)) for hop in range(loss.world_size)),
        *((STUCK, own + len(away) * total(hops == hop)) for hop in away),
        *((ASTRAY, value) for times in (1, 2) for value in astray(times)),
        *((DETACHED, own + total(others, *towers)) for towers in cut),
    ]:
        gradients = torch.autograd.grad(case.upstream * value, list(leaves.values()), retain_graph=True)
        yield fault, {"loss": value.detach(), **dict(zip(leaves, gradients, strict=True))}
