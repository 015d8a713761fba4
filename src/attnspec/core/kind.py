"""A kind of subject, and the kinds that are installed. Nothing here imports torch."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.resources.abc import Traversable
from typing import TYPE_CHECKING, Any, Protocol

from attnspec.core.errors import AuditError

if TYPE_CHECKING:
    from attnspec.core.options import Options
    from attnspec.core.subject import Subject


class Probing(Protocol):
    """What the module that a kind names as its `probing` holds."""

    resembles: Callable[[Any], bool]
    unprobed: Callable[[Any, "Options"], "Subject"]  # ready to sign a contract
    probed: Callable[[Any, "Options"], "Subject"]  # ready to give one


@dataclass(frozen=True, kw_only=True)
class Kind:
    """Its code is named and not imported, because the command's own process never imports torch."""

    name: str
    chapters: tuple[Traversable, ...]  # Markdown with its clauses
    laws: tuple[str, ...]  # modules, or patterns such as `package.test_*`
    probing: str
    diagnoser: str = "attnspec.diagnose.diagnoser:Diagnoser"
    reproducing: str = "attnspec.repro.reproducing:Reproducing"  # what its scripts need beyond its calls
    generality: int = 0  # the more subjects resemble it, the later it is asked

    @property
    def prober(self) -> Probing:
        module: Probing = pkgutil.resolve_name(self.probing)
        return module


@cache
def kinds() -> dict[str, Kind]:
    """The most general first."""
    found: list[Kind] = [point.load() for point in metadata.entry_points(group="attnspec.kinds")]
    if not found:
        raise AuditError("attnspec's installed metadata names no kind. Install it again.")
    return {kind.name: kind for kind in sorted(found, key=lambda kind: (-kind.generality, kind.name))}
