"""What a subject does not take. Cases are moved inside these limits before they run."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from attnspec.core.cases import Case
from attnspec.core.reasons import Reason


@dataclass(frozen=True)
class Limit:
    features: frozenset[str]  # alone, or together
    because: Reason

    @property
    def name(self) -> str:
        return " with ".join(sorted(self.features))

    def __str__(self) -> str:
        return f"{self.name}: {self.because}"


@dataclass
class Limits:
    refused: dict[frozenset[str], Reason] = field(default_factory=dict)
    sizes: dict[str, list[int]] = field(default_factory=dict)  # field → the only sizes that it takes
    sizes_because: dict[str, Reason] = field(default_factory=dict)
    always: dict[str, Any] = field(default_factory=dict)  # field → its value when a case leaves it off
    most_work: int = sys.maxsize

    def refuse(self, *features: str, because: Reason) -> None:
        self.refused.setdefault(frozenset(features), because)

    def restrict(self, name: str, sizes: Iterable[int], because: Reason) -> None:
        self.sizes[name], self.sizes_because[name] = sorted(set(sizes)), because

    def allow(self, *features: str) -> bool:
        return self.against(features) is None

    def against(self, features: Collection[str]) -> Limit | None:
        """The first limit that rules out a case with all of these."""
        for refused, because in self.refused.items():
            if refused.issubset(features):
                return Limit(refused, because)
        return None

    def conflicts(self, case: Case) -> list[frozenset[str]]:
        features = frozenset(case.features())
        return [refused for refused in self.refused if features >= refused]
