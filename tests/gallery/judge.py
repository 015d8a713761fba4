"""Audits a gallery entry, as briefly as its verdict allows."""

from dataclasses import replace

from attnspec.core.options import Options
from attnspec.loading.discovery import discover
from attnspec.report.model import Report, concluded, merged
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker


def bound(entry, **options):
    with like_a_worker():
        return bind(entry.subject, Options(**options, **entry.options))


def audits_until_failure(entry, seeds, *, effort="standard", clauses=None, shrunk=False):
    """For each seed, the report on `entry` up to its first failing law, over all clauses or those named."""
    subject = bound(entry, seed=seeds[0], effort=effort)
    laws = [
        law for law in discover() if law.applies_to(subject.kind) and law.clause in (clauses or [law.clause])
    ]
    # The order of the laws changes no verdict, so the likeliest to fail go first.
    laws.sort(key=lambda law: not law.cases.pairs)
    for seed in seeds:
        subject.options = replace(subject.options, seed=seed)
        by_clause = {}
        with like_a_worker():
            for law in laws:
                by_clause.setdefault(law.clause, []).append(result := check(law, subject, shrunk=shrunk))
                if result.status == "fail":
                    laws.sort(key=lambda other, failed=law: other is not failed)
                    break
        checks = [concluded(merged(group), ()) for group in by_clause.values()]
        run = {"target": entry.target, "seed": seed, "effort": effort, "strict": False}
        yield Report(**vars(profile_of(subject)), **run, checks=checks)


def audit_until_failure(entry, *, seed=0, **how):
    return next(audits_until_failure(entry, [seed], **how))


def worst_finding(report):
    """The gravest status in the report that holds something against the subject, if any does."""
    return next((status for status in ("fail", "hazard") if report.counts[status]), None)
