"""Reads the clauses out of the chapters in `spec/`."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import resources

from attnspec.core.kind import kinds

HEADING = re.compile(r"(?P<id>\w+\.\w+) \((?P<level>MUST|SHOULD)(?P<core>, core)?\): (?P<title>.+)")


@dataclass(frozen=True)
class Clause:
    id: str
    level: str
    core: bool  # an audit that leaves a core clause undecided is inconclusive
    title: str
    text: str


@cache
def clauses() -> dict[str, Clause]:
    found = {}
    chapters = [chapter for kind in kinds().values() for chapter in kind.chapters]
    for chapter in (*chapters, resources.files("attnspec.spec") / "contract.md"):
        markdown = chapter.read_text(encoding="utf-8")
        for section in re.split(r"^#+ ", markdown, flags=re.MULTILINE):
            heading, _, text = section.partition("\n")
            if match := HEADING.fullmatch(heading):
                found[match["id"]] = Clause(
                    match["id"], match["level"], bool(match["core"]), match["title"], text.strip()
                )
    return found


def clause(clause_id: str) -> Clause:
    """The clause with this id. One that a user's own property file made up is a MUST."""
    return clauses().get(clause_id) or Clause(clause_id, "MUST", False, "", "")
