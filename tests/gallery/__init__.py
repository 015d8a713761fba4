"""Right and faulty implementations whose verdicts are known, to measure the auditor against."""

import importlib
import pkgutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
KINDS = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]


@dataclass(frozen=True, kw_only=True)
class Entry:
    kind: str
    name: str
    subject: Any
    target: str  # for `attnspec audit`, from the repository's root
    options: dict[str, Any] = field(default_factory=dict)  # fields of `Options`
    fault: str | None = None  # the kind of fault; None for a right entry
    cause: str | None = None
    expect: str | None = None  # "fail" or "hazard"
    twin: "Entry | None" = None  # the right entry that this one is a mutation of


REGISTERED: dict[tuple[str, str], Entry] = {}


def register(kind, subject, *, module, name, twin=None, **facts):
    """Record `subject`, which `module` holds as `name`. `twin` is a subject that is already registered."""
    if twin is not None:
        twin = next(entry for entry in REGISTERED.values() if entry.subject is twin)
    path = Path(sys.modules[module].__file__).resolve().relative_to(ROOT)
    entry = Entry(
        kind=kind, name=name, subject=subject, target=f"{path.as_posix()}:{name}", twin=twin, **facts
    )
    assert REGISTERED.setdefault((kind, name), entry).target == entry.target, f"two entries are named {name}"
    return subject


def entries(kind):
    """The right entries of a kind, then the faulty ones."""
    package = importlib.import_module(f"gallery.{kind}")
    for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
        importlib.import_module(f"{package.__name__}.{module.name}")
    found = [entry for entry in REGISTERED.values() if entry.kind == kind]
    return sorted(found, key=lambda entry: (entry.fault is not None, entry.target))
