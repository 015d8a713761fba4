"""`@law` ties a property to a clause and to the cases that it runs on."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnspec.core.cases import Space

Body = Callable[[Any, Any], None]
PACKAGES = ("attnspec.properties", "attnspec.golden")


@dataclass(frozen=True)
class Law:
    clause: str
    cases: "Space"
    body: Body
    index: int  # among the laws stacked on one function
    cause: str | None = None

    @property
    def kind(self) -> str:
        return self.cases.case.kind

    @property
    def name(self) -> str:
        """The same wherever the file is imported from, because it seeds the cases."""
        return f"{self.body.__module__.rpartition('.')[2]}::{self.body.__name__}[{self.index}]"


def law(clause: str, cases: "Space", *, cause: str | None = None) -> Callable[[Body], Body]:
    """Run `body(subject, case)` on every subject of the cases' kind. Stack it to reuse one body.

    `cause` is what a failure proves about a subject that agrees with the oracle on the same case.
    """

    def attach(body: Body) -> Body:
        laws = vars(body).setdefault("attnspec_laws", [])
        laws.append(Law(clause, cases, body, len(laws), cause))
        return body

    return attach


def laws_of(thing: object) -> list[Law]:
    return list(reversed(getattr(thing, "__dict__", {}).get("attnspec_laws", [])))


def discover() -> list[Law]:
    modules = [
        importlib.import_module(f"{package}.{module.name}")
        for package, prefix in zip(PACKAGES, ("test_", "test_replay"), strict=True)
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
        if module.name.startswith(prefix)
    ]
    return [found for module in modules for thing in vars(module).values() for found in laws_of(thing)]
