"""The parent's side of an isolated audit. It never imports torch."""

import contextlib
import queue
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.report.model import Check, Profile, by_clause
from attnspec.run.remote import HUNG, Died, Worker

Progress = Callable[[int, int], None]  # the laws that are done, and all of them
TIMEOUT_AFTER_A_HANG = 3.0  # the verdict is known by then, and many laws may meet the same hang


class Pool:
    def __init__(self, target: str, options: Options, jobs: int, progress: Progress) -> None:
        self.target, self.options, self.jobs, self.progress = target, options, jobs, progress
        self.timeout = options.timeout
        self.idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.profile = Profile(kind=options.kind or "unknown")
        self.laws: dict[str, str] = {}  # name → clause
        self.done: dict[str, Check] = {}
        self.closing = False

    def run(self) -> tuple[Profile, list[Check]]:
        with contextlib.ExitStack() as stack:
            folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(self.jobs)]
            threads = ThreadPoolExecutor(self.jobs)
            stack.callback(threads.shutdown, cancel_futures=True)
            try:
                for folder in folders:
                    worker = Worker(self.target, self.options, folder)
                    stack.callback(worker.close)
                    self.idle.put(worker)
                return self.audit(worker, threads)
            except KeyboardInterrupt:
                self.closing = True
                return replace(self.profile, partial=True), by_clause(self.checks())

    def audit(self, worker: Worker, threads: ThreadPoolExecutor) -> tuple[Profile, list[Check]]:
        try:
            greeting = worker.ready()
        except (Died, AuditError) as error:
            if not worker.fatal_probes:
                raise AuditError(
                    f"Loading {self.target} failed: {error}" if isinstance(error, Died) else str(error)
                ) from None
            note = "It kept dying while it was being probed, so no other clause was checked."
            first = worker.fatal_probes[0]
            return Profile(kind=kind_of(first), notes=[note]), [probe_check(first)]
        self.profile, self.laws = Profile(**greeting["profile"]), greeting["laws"]
        for count, _ in enumerate(threads.map(self.check, self.laws), start=1):
            self.progress(count, len(self.laws))
        checks = by_clause([*map(probe_check, worker.fatal_probes), *self.checks()])
        if any(check.status in ("fail", "hazard") for check in checks):
            with contextlib.suppress(Died):  # the findings stand without their causes
                request = {"diagnose": [asdict(check) for check in checks], "timeout": self.timeout}
                checks = [Check(**check) for check in worker.ask(request)]
        return self.profile, checks

    def check(self, law: str) -> None:
        if self.closing:
            return
        worker = self.idle.get()
        try:
            result = Check(**worker.ask({"law": law, "timeout": self.timeout}))
        except Died as death:
            result = death.as_check(self.laws[law])
            if str(death) == HUNG:
                self.timeout = min(self.timeout, TIMEOUT_AFTER_A_HANG)
        finally:
            self.idle.put(worker)
        if not self.closing:
            self.done[law] = result

    def checks(self) -> list[Check]:
        return [
            self.done.get(law) or Check(clause=clause_id, status="inconclusive", detail="interrupted")
            for law, clause_id in self.laws.items()
        ]


def kind_of(death: Died) -> str:
    return str((death.last or {})["kind"])


def probe_check(death: Died) -> Check:
    """A probe belongs to no clause, so its death counts against the first core one."""
    return death.as_check(
        next(c.id for c in clauses().values() if c.core and c.id.startswith(kind_of(death)))
    )
