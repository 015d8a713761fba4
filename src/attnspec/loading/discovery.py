"""Finds the laws: those of the installed kinds, and those in the user's own folders."""

import fnmatch
import importlib
import pkgutil
import traceback
from collections.abc import Iterable
from pathlib import Path

from attnspec.core.errors import AuditError
from attnspec.core.kind import kinds
from attnspec.core.laws import Law, laws_of, require_asserts
from attnspec.loading.packages import import_file

OF_EVERY_KIND = "attnspec.properties.test_contract"


def laws_for(kind: str, folders: Iterable[str] = ()) -> list[Law]:
    return [law for law in discover(folders) if law.applies_to(kind)]


def discover(folders: Iterable[str] = ()) -> list[Law]:
    require_asserts()
    patterns = dict.fromkeys(
        [*(pattern for kind in kinds().values() for pattern in kind.laws), OF_EVERY_KIND]
    )
    matching = dict.fromkeys(name for pattern in patterns for name in modules_matching(pattern))
    modules = map(importlib.import_module, matching)
    laws = [found for module in modules for thing in vars(module).values() for found in laws_of(thing)]
    names = {found.name: found for found in laws}
    for found in (found for folder in folders for found in laws_in_folder(Path(folder))):
        if found.name not in names:
            laws.append(names.setdefault(found.name, found))
        elif place_of(names[found.name]) != place_of(found):  # rather than one law that two files import
            raise AuditError(f"{place_of(found)} has the name of {place_of(names[found.name])}. Rename it.")
    return laws


def modules_matching(pattern: str) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    package = pattern.rpartition(".")[0]
    names = (
        f"{package}.{found.name}" for found in pkgutil.iter_modules(importlib.import_module(package).__path__)
    )
    return fnmatch.filter(names, pattern)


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
