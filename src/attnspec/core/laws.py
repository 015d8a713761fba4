"""`@law` ties a property to a clause and to the cases that it runs on."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from attnspec.core.errors import AuditError

if TYPE_CHECKING:
    from attnspec.core.cases import Space

Body = Callable[[Any, Any], None]
Cause = str | Callable[[Any, Any, Any], str | None] | None
DEEP_PARTS = 10
EVERY_KIND = "any"


@dataclass(frozen=True)
class Law:
    clause: str
    cases: "Space"
    body: Body
    index: int  # among the laws stacked on one function
    cause: Cause = None

    @property
    def kind(self) -> str:
        return self.cases.case.kind

    def applies_to(self, kind: str) -> bool:
        return self.kind in (kind, EVERY_KIND)

    def parts(self, effort: str) -> range:
        """A deep run is several independent ones, each with cases of its own."""
        once = effort != "deep" or self.cases.deep_only or self.kind == EVERY_KIND
        return range(1 if once else DEEP_PARTS)

    @property
    def name(self) -> str:
        """The same wherever the file is imported from, because it seeds the cases."""
        return f"{self.body.__module__.rpartition('.')[2]}::{self.body.__name__}[{self.index}]"


def law(clause: str, cases: "Space", *, cause: Cause = None) -> Callable[[Body], Body]:
    """Run `body(subject, case)` on every subject of the cases' kind. Stack it to reuse one body.

    `cause` is what a failure proves about a subject that agrees with the oracle on the same case.
    If that needs finding out, it is a function of the subject, the smallest case and its boundary.
    """

    def attach(body: Body) -> Body:
        laws = vars(body).setdefault("attnspec_laws", [])
        laws.append(Law(clause, cases, body, len(laws), cause))
        return body

    return attach


def laws_of(thing: object) -> list[Law]:
    return list(reversed(getattr(thing, "__dict__", {}).get("attnspec_laws", [])))


def require_asserts() -> None:
    """Laws fail by `assert` and subjects refuse by it, in any of the files that they call."""
    if sys.flags.optimize:
        raise AuditError(
            "python -O and PYTHONOPTIMIZE remove assert statements, so no verdict in this process could be "
            "trusted. Run without them, or give `attnspec audit` or `attnspec.audit` a target such as "
            "file.py:name, whose workers keep their asserts."
        )
