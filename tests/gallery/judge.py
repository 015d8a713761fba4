"""Audits a gallery entry, as briefly as its verdict allows."""

from attnspec.core.laws import discover
from attnspec.core.options import Options
from attnspec.report.model import Report, merged
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker

BROAD = ("attention.combinations",)  # most faults fall to these, so they go first


def audit_until_failure(entry, *, seed=0, effort="standard", clauses=None, first=BROAD):
    """The report on `entry` up to its first failing law, over all clauses or only those named."""
    by_clause = {}
    with like_a_worker():
        subject = bind(entry.subject, Options(seed=seed, effort=effort, **entry.options))
        for law in sorted(discover(), key=lambda law: law.clause not in first):
            if law.kind == subject.kind and (clauses is None or law.clause in clauses):
                by_clause.setdefault(law.clause, []).append(result := check(law, subject))
                if result.status == "fail":
                    break
    checks = [merged(group) for group in by_clause.values()]
    run = {"target": entry.target, "seed": seed, "effort": effort, "strict": False}
    return Report(**vars(profile_of(subject)), **run, checks=checks)


def worst_finding(report):
    """The gravest status in the report that holds something against the subject, if any does."""
    return next((status for status in ("fail", "hazard") if report.counts[status]), None)
