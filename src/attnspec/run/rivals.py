"""Finds out whether a subject that fails is right under other conventions than its names promise."""

from dataclasses import replace

from attnspec.core.errors import AuditError
from attnspec.core.laws import Law
from attnspec.core.reasons import Source
from attnspec.core.subject import Subject
from attnspec.diagnose.grouping import diagnose
from attnspec.report.model import Check, merged, size_of
from attnspec.run.bind import bind_again
from attnspec.run.check import check


def rival_conventions(subject: Subject) -> dict[str, str]:
    """What detection finds where a declaration or a known API had pinned something else."""
    conventions = subject.conventions
    promised = [
        n for n, why in conventions.pinned_by.items() if why.source in (Source.DECLARATION, Source.API)
    ]
    found = bind_again(subject, heed_names=False).conventions if promised else {}
    return {name: found[name] for name in promised if found.get(name, conventions[name]) != conventions[name]}


def overriding(subject: Subject, rival: dict[str, str]) -> tuple[dict[str, str], Subject]:
    """The settings that give the rival conventions, and the subject under them. One may bring the rest."""
    first = dict([next(iter(rival.items()))])
    overridden = bind_again(subject, settings={**subject.options.settings, **first})
    if rival.items() <= overridden.conventions.items():
        return first, overridden
    return rival, bind_again(subject, settings={**subject.options.settings, **rival})


def broken_promise(subject: Subject, rival: dict[str, str]) -> str:
    conventions = subject.conventions
    sources = " and ".join(dict.fromkeys(conventions.pinned_by[name].text for name in rival))
    promised = ", ".join(f"{name}={conventions[name]}" for name in rival)
    actual = [f"{name}={value}" for name, value in rival.items()]
    return (
        f"It is right with {', '.join(actual)}, but {sources} promises {promised}. "
        f"If that is intended, pass {' '.join(f'--set {one}' for one in actual)}."
    )


def with_broken_promises(checks: list[Check], laws: list[Law], subject: Subject) -> list[Check]:
    """The checks in the same order. Those that a `--set` would cure become one finding, which names it."""
    failing = [one for one in checks if one.status in ("fail", "hazard")]
    if not any(one.status == "fail" for one in failing):
        return checks
    try:
        if not (rival := rival_conventions(subject)):
            return checks
        rival, overridden = overriding(subject, rival)
    except AuditError:
        return checks

    def status_then(clause_id: str) -> str:
        results = [check(law, overridden, shrunk=False) for law in laws if law.clause == clause_id]
        return merged(results).status if results else "fail"

    statuses = {one.clause: status_then(one.clause) for one in failing}
    passing = [one for one in failing if one.status == "fail" and statuses[one.clause] == "pass"]
    if not passing:
        return checks
    leaders = [one for one in diagnose(passing, laws, subject) if not one.same_cause_as]
    leader = min(leaders, key=lambda one: ("law" not in (one.counterexample or {}), size_of(one)))
    cause = " ".join(filter(None, (broken_promise(subject, rival), leader.diagnosis)))

    def joined(one: Check) -> Check:
        if one.clause == leader.clause:
            return replace(leader, diagnosis=cause)
        if statuses.get(one.clause) in ("pass", "unsupported"):
            return replace(one, diagnosis=cause, same_cause_as=leader.clause)
        return one

    return list(map(joined, checks))
