"""What diagnosis asks of a kind. Each method has an answer that suits a kind which knows no more."""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from attnspec.core.cases import Axes, Case
from attnspec.core.kind import kinds
from attnspec.core.subject import Subject

if TYPE_CHECKING:
    from attnspec.diagnose.boundary import Boundary
    from attnspec.diagnose.lines.stages import Stages

S = TypeVar("S", bound=Subject)
C = TypeVar("C", bound=Case)
Test = Callable[[Any], bool]


class Diagnoser(Generic[S, C]):
    def __init__(self, subject: S) -> None:
        self.subject = subject

    def explain(self, case: C, boundary: "Boundary") -> str | None:
        """The named fault that accounts for a failure of `assert_agrees`, once fresh inputs confirm it."""
        return None

    def unsteadiness(self, case: C) -> str | None:
        """What else than `case` decides its result, if anything does: chance, or an earlier call."""
        return None

    def illustrate(self, case: C) -> dict[str, Any]:
        """Anything more that a report should show beside a counterexample."""
        return {}

    def stages(self, case: C) -> "Stages | None":
        """What a right computation may hold on its way. The subject's own operations are held to it."""
        return None

    def lively(self, case: C) -> dict[str, Any]:
        """Changes after which no two stages are equal by chance."""
        return {}

    def suspects(self, case: C) -> list[str]:
        """Lines that such a failure often comes from, for after those that the evidence points at."""
        return []

    # The rest serves `boundary.py`, which tells where a fault begins.

    def variants(self, case: C, axes: Axes) -> list[C]:
        """The same form of case with other values."""
        return [case, case.but(seed=case.seed + 1)]

    def relations(self, case: C) -> list[tuple[str, Test, dict[str, Any]]]:
        """Facts that involve several fields: in words, as a test, and the change that undoes each."""
        return []

    def untied(self, case: C) -> list[C]:
        """Where one field sets two sizes, the cases that keep only one of them large."""
        return []

    def ample_sizes(self, case: C) -> dict[str, Any]:
        """Sizes that leave no axis so short that it hides a fault."""
        return {}

    def substitutes(self, name: str) -> list[tuple[str, Any]]:
        """Other fields, with values, that may do what this one does."""
        return []

    def uses(self, case: C, name: str, off: Any) -> bool:
        """Whether an option is on, through its own field or another."""
        return bool(getattr(case, name) != off)

    def wider(self, case: C, name: str) -> list[tuple[str, Test]]:
        """Weaker conditions, in words and as a test, for when one on this field proves too narrow."""
        return []

    def noun(self, name: str) -> str:
        return name.replace("_", " ")

    def is_obvious(self, case: C, name: str, most: int) -> bool:
        """Whether nearly every fault needs this size to exceed `most`."""
        return case.looks_inside and name == "length" and most == 1  # one token has nothing to weigh

    def describe(self, name: str, failing: list[Any], every: bool) -> str | None:
        """An option in words: the values of it that fail, or with `every`, any use of it."""
        if every:
            return self.noun(name) if isinstance(failing[0], bool) else None
        return f"{self.noun(name)} {' or '.join(map(str, failing))}"


def diagnoser_for(subject: Subject) -> Diagnoser[Any, Any]:
    found: Diagnoser[Any, Any] = pkgutil.resolve_name(kinds()[subject.kind].diagnoser)(subject)
    return found


def ample_sizes(subject: Subject, case: Case) -> dict[str, Any]:
    """A subject that compiles gets the sizes that probing gave it."""
    if subject.pace != "compiled":
        return diagnoser_for(subject).ample_sizes(case)
    return {name: size for name, size in case.shared_shapes()[0].items() if name != "dtype"}
