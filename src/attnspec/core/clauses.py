"""Reads the clauses out of the chapters in `spec/`."""

import re
from dataclasses import dataclass
from functools import cache
from importlib import resources

from attnspec.core.options import KINDS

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
    for chapter in (*KINDS, "accuracy"):
        markdown = resources.files("attnspec.spec").joinpath(f"{chapter}.md").read_text(encoding="utf-8")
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
