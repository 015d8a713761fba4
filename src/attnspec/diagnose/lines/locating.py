"""Weighs the clues against each statement of a subject that fails. No clue, no line."""

from collections import defaultdict

from attnspec.core.cases import Case
from attnspec.core.errors import AuditError
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.lines.branches import branch_clues, passing_runs, statements_of
from attnspec.diagnose.lines.operations import operation_clues
from attnspec.diagnose.lines.running import run
from attnspec.diagnose.lines.statements import Source, Statement
from attnspec.diagnose.lines.taping import livelier, taped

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
    body = type(subject).assert_agrees if general else law.body
    failing = run(body, subject, case)
    if not (failing.failed and failing.lines):
        return []
    source = Source()
    clues = list(branch_clues(failing, passing_runs(subject, law, case, boundary, general), source))
    cases = dict.fromkeys([livelier(subject, case, boundary), case] if general else [case])
    if taping := next(filter(None, (taped(subject, body, one) for one in cases)), None):
        ran = statements_of(failing if taping.case == case else run(body, subject, taping.case), source)
        in_tiles = not boundary.fields.isdisjoint(case.ladders)
        clues += operation_clues(taping, source, ran, against_oracle=general, in_tiles=in_tiles)

    weights: dict[Statement, float] = defaultdict(float)
    for statement, weight in clues:
        weights[statement] += weight
    ranked = sorted(weights, key=weights.__getitem__, reverse=True)
    # Of a statement that holds a lambda, only a later line may have run.
    shown = {source.at(line): line for line in sorted(failing.lines, reverse=True)}
    return ["{}:{}".format(*shown.get(statement, statement.line)) for statement in ranked[:MOST_FOUND]]
