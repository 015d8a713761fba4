"""The Python entry points."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.laws import require_asserts
from attnspec.core.options import options_from
from attnspec.loading.targets import parse
from attnspec.report.model import Report
from attnspec.run.pool import Pool, Progress

MOST_DEFAULT_JOBS = 4  # each worker pays for its own import of torch


def audit(
    subject: Any,
    *,
    kind: str | None = None,
    like: str | None = None,
    settings: Mapping[str, object] | None = None,
    dtypes: Iterable[object] | str = (),
    device: str = "cpu",
    effort: str = "standard",
    seed: int = 0,
    jobs: int | None = None,
    timeout: float = 60.0,
    require: Iterable[str] | str = (),
    against: Any = None,
    example: Any = None,
    strict: bool = False,
    properties: Iterable[Path | str] | Path | str = (),
    expected_failures: Mapping[str, str] | None = None,
    reproduce: bool = False,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Hold `subject` to the specification.

    A target string runs in worker processes, which `jobs` and `timeout` govern. A live function or module
    runs in this one. `example` holds the arguments of a real call. Raises `AuditError` when the audit
    cannot start.
    """
    options = options_from(
        kind=kind,
        like=like,
        settings=settings,
        dtypes=dtypes,
        device=device,
        effort=effort,
        seed=seed,
        jobs=jobs,
        timeout=timeout,
        require=require,
        against=against,
        example=example,
        strict=strict,
        properties=properties,
        expected_failures=expected_failures,
        reproduce=subject if reproduce and isinstance(subject, str) else None,
    )
    if not options.properties:  # which may add clauses
        options.require_known_clauses(clauses())
    for given in (subject, against, example):
        if isinstance(given, str):
            parse(given)
    if isinstance(subject, str):
        if not isinstance(against, str | None):
            raise AuditError("A target runs in workers, so what it is compared against must be a target too.")
        if not isinstance(example, str | None):
            raise AuditError("A target runs in workers, so its example must be a target too.")
        target = subject
        jobs = jobs or min(os.cpu_count() or 1, MOST_DEFAULT_JOBS)
        profile, checks = Pool(subject, options, jobs, progress).run()
    else:
        require_asserts()
        from attnspec.run.inline import run_inline  # imports torch

        target = getattr(subject, "__name__", type(subject).__name__)
        profile, checks = run_inline(subject, options)
    checks = [replace(c, expected_failure=options.expected_failures.get(c.clause)) for c in checks]
    report = Report(**vars(profile), target=target, seed=seed, effort=effort, strict=strict, checks=checks)
    if report.partial:
        raise Interrupted(report)
    options.require_known_clauses(dict.fromkeys([*clauses(), *(check.clause for check in checks)]))
    return report


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, carrying what the audit had found by then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def assert_conforms(subject: Any, **options: Any) -> Report:
    """Like `audit`, but raise an `AssertionError` that shows the report unless the subject conforms."""
    __tracebackhide__ = True
    report = audit(subject, **options)
    if report.verdict != "conforms":
        from attnspec.report.text import as_string, render

        raise AssertionError(as_string(render(report)))
    return report
