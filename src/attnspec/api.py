"""The Python entry points."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.report.model import Report
from attnspec.run.pool import Pool, Progress
from attnspec.run.targets import parse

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
    strict: bool = False,
    reproduce: bool = False,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Hold `subject` to the specification.

    A target string runs in worker processes, which `jobs` and `timeout` govern. A live function or module
    runs in this one. Raises `AuditError` when the audit cannot start.
    """
    options = Options(
        kind=kind,
        like=like,
        settings={name: str(value) for name, value in (settings or {}).items()},
        dtypes=tuple(name.removeprefix("torch.") for name in names(dtypes)),
        device=str(device),
        effort=effort,
        seed=seed,
        timeout=timeout,
        require=names(require),
        against=against,
        strict=strict,
        reproduce=subject if reproduce and isinstance(subject, str) else None,
    )
    if jobs is not None and not 1 <= jobs <= 256:
        raise AuditError(f"The number of jobs must be between 1 and 256, not {jobs}.")
    for given in (subject, against):
        if isinstance(given, str):
            parse(given)
    if isinstance(subject, str):
        if not isinstance(against, str | None):
            raise AuditError("A target runs in workers, so what it is compared against must be a target too.")
        target = subject
        jobs = jobs or min(os.cpu_count() or 1, MOST_DEFAULT_JOBS)
        profile, checks = Pool(subject, options, jobs, progress).run()
    else:
        from attnspec.run.inline import run_inline  # imports torch

        target = getattr(subject, "__name__", type(subject).__name__)
        profile, checks = run_inline(subject, options)
    report = Report(**vars(profile), target=target, seed=seed, effort=effort, strict=strict, checks=checks)
    if report.partial:
        raise Interrupted(report)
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


def names(given: Iterable[object] | str) -> tuple[str, ...]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return tuple(name for item in items for name in str(item).replace(",", " ").split())
