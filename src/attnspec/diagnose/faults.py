"""What it takes for a named fault to count as the cause."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from attnspec.core.compare import Bounded

FEWEST_WITNESSES = 3  # fresh calls, each of which the fault must reproduce
# An explanation has no bound of its own, so beyond the oracle's it may miss this share of what it explains.
UNEXPLAINED = 0.01

T = TypeVar("T")
Results = Mapping[str, Tensor | None]  # by name, such as "output" or "dq"


class Symptom(str):
    """Words that describe a failure without naming its cause, so two faults may share them."""


def reproduces(other: Tensor | None, actual: Tensor, right: Bounded) -> bool:
    """Whether `actual` is `other`, which is not the right answer."""
    if other is None or other.shape != actual.shape or right.admits(other):
        return False
    gap = (other - right.value).abs().where(right.bound.isfinite(), 0).amax()
    return bool(gap < torch.inf) and Bounded(other, right.bound + UNEXPLAINED * gap).admits(actual)


@dataclass(frozen=True)
class Witness(Generic[T]):
    """One call of the subject: what it was given, and each result beside the right one."""

    given: T
    results: Mapping[str, tuple[Tensor, Bounded]]

    @property
    def wrong(self) -> list[str]:
        return [name for name, (actual, right) in self.results.items() if not right.admits(actual)]

    def only(self, name: str) -> "Witness[T]":
        return Witness(self.given, {name: self.results[name]})


@dataclass(frozen=True)
class Fault(Generic[T]):
    """A wrong way to compute something, with the words that explain it."""

    diagnosis: str
    results: Callable[[T], Results]  # leaves out those for which this call has no room

    def explains(self, witness: Witness[T]) -> bool:
        results = self.results(witness.given)
        return all(reproduces(results.get(name), *witness.results[name]) for name in witness.wrong)


def confirmed(faults: Iterable[Fault[T]], witnesses: Sequence[Witness[T]]) -> Iterable[Fault[T]]:
    """Those that give every wrong result of the witnesses, in order. None does if too few are wrong."""
    wrong = [witness for witness in witnesses if witness.wrong]
    return (fault for fault in faults if len(wrong) >= FEWEST_WITNESSES and all(map(fault.explains, wrong)))


def diagnosis_of(faults: Iterable[Fault[T]], witnesses: Sequence[Witness[T]]) -> str | None:
    """Faults that fit every witness describe one behaviour, so list the usual ones first."""
    return next((fault.diagnosis for fault in confirmed(faults, witnesses)), None)


def randomness(run: Callable[[int], Tensor]) -> str | None:
    """`run` calls the subject outside training, once torch's generator has the given seed."""
    first, other, again = (run(seed).nan_to_num() for seed in (0, 1, 0))
    if first.equal(again) and not first.equal(other):
        return "It stays random outside training, as dropout that is never turned off does."
    return None
