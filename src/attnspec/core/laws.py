"""`@law` ties a property to a clause and to the cases that it runs on."""

import importlib
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnspec.core.errors import AuditError
from attnspec.loading.targets import import_file

if TYPE_CHECKING:
    from attnspec.core.cases import Space

Body = Callable[[Any, Any], None]
Cause = str | Callable[[Any, Any, Any], str | None] | None
DEEP_PARTS = 10
PACKAGES = ("attnspec.properties", "attnspec.golden")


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

    def parts(self, effort: str) -> range:
        """A deep run is several independent ones, each with cases of its own."""
        return range(DEEP_PARTS if effort == "deep" and not self.cases.deep_only else 1)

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


def discover(folders: Iterable[str] = ()) -> list[Law]:
    """The installed laws, then those in the user's own folders."""
    require_asserts()
    modules = [
        importlib.import_module(f"{package}.{module.name}")
        for package, prefix in zip(PACKAGES, ("test_", "test_replay"), strict=True)
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__)
        if module.name.startswith(prefix)
    ]
    laws = [found for module in modules for thing in vars(module).values() for found in laws_of(thing)]
    names = {found.name: found for found in laws}
    for found in (found for folder in folders for found in laws_in_folder(Path(folder))):
        if found.name not in names:
            laws.append(names.setdefault(found.name, found))
        elif place_of(names[found.name]) != place_of(found):  # rather than one law that two files import
            raise AuditError(f"{place_of(found)} has the name of {place_of(names[found.name])}. Rename it.")
    return laws


def place_of(found: Law) -> str:
    return f"{found.body.__code__.co_filename}, line {found.body.__code__.co_firstlineno}"


def laws_in_folder(folder: Path) -> list[Law]:
    files = [path for path in sorted(folder.rglob("[!_.]*.py")) if path.name != "conftest.py"]
    if not (laws := [found for path in files for found in laws_in_file(path)]):
        raise AuditError(f"No file in {folder} has a function marked with @attnspec.law.")
    return laws


def laws_in_file(path: Path) -> list[Law]:
    try:
        laws = [found for thing in vars(import_file(path)).values() for found in laws_of(thing)]
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit and pytest.skip too
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path.resolve())
        ]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise AuditError(f"Loading {path}, line {line} failed: {type(error).__name__}: {error}") from None
    for found in laws:
        if not (isinstance(found.clause, str) and hasattr(found.cases, "case")):
            raise AuditError(
                f'{place_of(found)}: write @law("my.clause", attention_cases(...)), or the like.'
            )
    return laws
