"""Reads `[tool.attnspec]` from the nearest pyproject.toml that has it. Nothing here imports torch."""

import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from attnspec.core.errors import AuditError
from attnspec.core.options import dotted, listed, options_from, require_one_of


def is_list(value: Any, *types: type) -> bool:
    return type(value) is list and all(type(item) in types for item in value)


def is_table(value: Any, *types: type) -> bool:
    return type(value) is dict and all(type(item) in types for item in value.values())


# What a value must be, in words and as a test. `type` rather than `isinstance`, since true is not a seed.
TEXT = "a string", lambda v: type(v) is str
TEXTS = "a list of strings", lambda v: is_list(v, str)
WHOLE = "an integer", lambda v: type(v) is int
SHARED_KEYS = {
    **dict.fromkeys(("kind", "like", "device", "effort", "example"), TEXT),
    **dict.fromkeys(("dtypes", "require", "properties"), TEXTS),
    **dict.fromkeys(("seed", "jobs"), WHOLE),
    "timeout": ("a number of seconds", lambda v: type(v) in (int, float)),
    "strict": ("true or false", lambda v: type(v) is bool),
    "settings": (
        'a table such as { layout = "BLHD" }',
        lambda v: type(v) is dict and is_table(dotted(v), str, int, float, bool, list),
    ),
    "expected_failures": (
        'a table of quoted clauses and reasons, such as { "attention.output" = "why" }',
        lambda v: is_table(v, str),
    ),
}
TOP_KEYS = SHARED_KEYS | {"targets": ("a list of strings or tables", lambda v: is_list(v, str, dict))}
TARGET_KEYS = SHARED_KEYS | dict.fromkeys(("target", "name", "against"), TEXT)


@dataclass(frozen=True)
class Entry:
    """One thing to audit."""

    subject: Any  # a target, or a live object
    name: str
    root: Path  # where the paths in its targets start
    options: Mapping[str, Any] = field(default_factory=dict)  # keywords of `audit`

    def but(self, options: Mapping[str, Any]) -> Self:
        """Tables are merged and property folders added. Any other option replaces the old one."""
        merged = {**self.options, **options}
        for key in self.options.keys() & options.keys():
            if key in ("settings", "expected_failures") and isinstance(options[key], Mapping):
                merged[key] = dotted(self.options[key]) | dotted(options[key])
            elif key == "properties":
                merged[key] = [*self.options[key], *options[key]]
        return replace(self, options=merged)


@dataclass(frozen=True)
class Config:
    shared: Mapping[str, Any] = field(default_factory=dict)
    targets: list[Entry] = field(default_factory=list)

    def entries(self, subject: Any = None) -> list[Entry]:
        """Every listed target, or else `subject` with the options that the file has for it."""
        if subject is None:
            if not self.targets:
                raise AuditError(
                    "Name a target, such as model.py:attention, "
                    "or list `targets` under [tool.attnspec] in pyproject.toml."
                )
            return self.targets
        here = Path.cwd()
        if isinstance(subject, str):
            if ":" not in subject and self.targets:
                require_one_of("target name", subject, [entry.name for entry in self.targets])
            wanted = located(subject, here)
            if found := [
                e for e in self.targets if subject == e.name or wanted == located(e.subject, e.root)
            ]:
                return found
        # What is known to be wrong with the listed targets excuses no other.
        shared = {key: value for key, value in self.shared.items() if key != "expected_failures"}
        return [Entry(subject, name_of(subject), here, shared)]


def located(target: str, root: Path) -> str:
    match = re.fullmatch(r"(.+?\.(?:py|ipynb)):(.*)", target, re.DOTALL)
    return f"{(root / match[1]).resolve()}:{match[2]}" if match else target


def name_of(subject: Any) -> str:
    """A name that suits a file and pytest's -k."""
    text = subject if isinstance(subject, str) else getattr(subject, "__name__", type(subject).__name__)
    return re.sub(r"\W+", "_", re.sub(r"\.(py|ipynb):", ":", text)).strip("_")


def find_config(start: Path) -> Config:
    for path in (folder / "pyproject.toml" for folder in (start, *start.parents)):
        try:
            text = path.read_text(encoding="utf-8-sig") if path.is_file() else ""
            # A file that never mentions attnspec may be broken without stopping an audit.
            tools = tomllib.loads(text).get("tool") if "attnspec" in text else None
            if isinstance(tools, dict) and "attnspec" in tools:
                return config_of(tools["attnspec"], path.parent)
        except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise AuditError(f"{path} is not valid TOML in UTF-8: {error}.") from None
        except (AuditError, OSError) as error:
            raise AuditError(f"{path}: {error}") from None
    return Config()


def config_of(table: Any, root: Path) -> Config:
    shared = checked(table, TOP_KEYS, "[tool.attnspec]", root)
    if "example" in shared:  # it serves targets whose paths start elsewhere, too
        shared["example"] = located(shared["example"], root)
    targets = []
    for number, item in enumerate(shared.pop("targets", ()), start=1):
        where = f"target {number} of [tool.attnspec]"
        own = checked({"target": item} if isinstance(item, str) else item, TARGET_KEYS, where, root)
        if not (target := own.pop("target", None)):
            raise AuditError(f'The {where} needs a line such as target = "model.py:attention".')
        if not re.fullmatch(r"[\w-]+", name := own.pop("name", name_of(target))):
            raise AuditError(f"The name of {where} may have only letters, digits, _ and -, not {name!r}.")
        targets.append(Entry(target, name, root, shared).but(own))
    for name, count in Counter(entry.name for entry in targets).items():
        if count > 1:
            raise AuditError(f"{count} targets are called {name!r}. Give each a `name` of its own.")
    for options in (shared, *(entry.options for entry in targets)):
        options_from(**options)  # so that a bad value stops the run before the first audit
    return Config(shared, targets)


def checked(table: Any, keys: Mapping[str, Any], where: str, root: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise AuditError(f"{where} must be a table, not {table!r}.")
    for key, value in table.items():
        require_one_of(f"key in {where}:", key, keys)
        wanted, fits = keys[key]
        if not fits(value):
            raise AuditError(f"`{key}` in {where} must be {wanted}, not {value!r}.")
    return with_folders_from(root, table)


def with_folders_from(root: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    folders = listed(options.get("properties", ()))
    return {**options, "properties": [root / Path(folder).expanduser() for folder in folders]}
