"""Records the operations of a failing case, on values lively enough to tell one stage from another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from attnspec.core.autodiff import tensors_in
from attnspec.core.cases import Case
from attnspec.core.errors import Violation
from attnspec.core.laws import Body
from attnspec.core.subject import Subject
from attnspec.core.trial import Tensors, Watcher
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import diagnoser_for
from attnspec.diagnose.lines.stages import Numbers, Stages
from attnspec.infer.attempt import attempt
from attnspec.inside.recorder import is_unchanged, record
from attnspec.inside.tape import Tape

MOST_WORK = 200_000  # every intermediate of a case is copied and sorted


class Taping(Watcher):
    """Keeps the last call, its backward pass, and the comparison that then failed."""

    def __init__(self, case: Case, stages: Stages) -> None:
        super().__init__()
        self.case, self.stages = case, stages
        self.tape = Tape()
        self.backward_tape: Tape | None = None
        self.overwritten: list[Tensor] = []  # arguments, as the call left them
        self.actual: Tensor | None = None
        self.expected: Tensor | None = None

    def call(
        self, callee: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        given = [one for one in tensors_in([args, kwargs]) if one.is_floating_point()]
        live = list(filter(self.stages.is_an_input, given))
        copies = [one.detach().clone() for one in given]
        returned, self.tape = record(callee, lambda: run(*args, **kwargs), live, {})
        self.overwritten = [now for now, was in zip(given, copies, strict=True) if not is_unchanged(was, now)]
        return returned

    def backward(
        self, run: Callable[[], Tensors], outputs: Tensors, upstream: Tensors, leaves: Tensors
    ) -> Tensors:
        gradients, self.backward_tape = record(None, run, [*outputs, *upstream, *leaves], {})
        return list(gradients)

    @property
    def is_about_a_gradient(self) -> bool:
        if self.actual is None or self.backward_tape is None:
            return False
        numbers = Numbers(self.actual)
        return not any(numbers.match(Numbers(one.tensor), 0.0) for one in self.tape.calls[0].returned)

    def mismatch(self, violation: Violation, actual: Tensor | None, expected: Any, what: str) -> None:
        self.actual, self.expected = actual, getattr(expected, "value", None)


def livelier(subject: Subject, case: Case, boundary: Boundary) -> Case:
    for name, value in diagnoser_for(subject).lively(case).items():
        other = case.but(**{name: value})
        case = other if subject.takes(other) and boundary.holds(other) else case
    return case


def taped(subject: Subject, body: Body, case: Case) -> Taping | None:
    """None if the case does not fail, or if its kind names no stages."""
    if subject.conventions.get("framework", "torch") != "torch":
        return None
    if case.work() > MOST_WORK or (stages := diagnoser_for(subject).stages(case)) is None:
        return None
    taping = Taping(case, stages)
    with taping.watching():
        failed = attempt(lambda: body(subject, case), case).failed
    return taping if failed and taping.tape.steps else None
