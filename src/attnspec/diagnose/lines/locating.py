"""Weighs the clues against each statement of a subject that fails. No clue, no line."""

from collections import defaultdict

from attnspec.core.cases import Case
from attnspec.core.errors import AuditError
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.lines.branches import branch_clues, passing_runs
from attnspec.diagnose.lines.running import run
from attnspec.diagnose.lines.statements import Source, Statement

MOST_FOUND = 3


def locate(subject: Subject, law: Law, case: Case, boundary: Boundary, *, general: bool) -> list[str]:
    """`file:line`, the likeliest first. `general` says that the comparison with the oracle fails too."""
    if subject.pace == "compiled":  # its lines run only while it compiles
        return []
    try:
        return suspects(subject, law, case, boundary, general)
    except AuditError:
        raise
    except Exception:  # code can behave otherwise while it is watched, and the finding stands without a line
        return []


def suspects(subject: Subject, law: Law, case: Case, boundary: Boundary, general: bool) -> list[str]:
    failing = run(type(subject).assert_agrees if general else law.body, subject, case)
    if not (failing.failed and failing.lines):
        return []
    source = Source()
    weights: dict[Statement, float] = defaultdict(float)
    passing = passing_runs(subject, law, case, boundary, general)
    for statement, weight in branch_clues(failing, passing, source):
        weights[statement] += weight
    ranked = sorted(weights, key=weights.__getitem__, reverse=True)
    return ["{}:{}".format(*statement.line) for statement in ranked[:MOST_FOUND]]
