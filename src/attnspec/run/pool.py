"""The parent's side of an isolated audit. It never imports torch."""

import contextlib
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.report.model import Check, Profile, by_clause
from attnspec.report.toml import Line
from attnspec.run.remote import HUNG, TIMEOUT_AFTER_A_HANG, Died, NeverBound, Probing, Worker

Progress = Callable[[int, int], None]  # the laws that are done, and all of them


class Pool:
    def __init__(self, target: str, options: Options, jobs: int, progress: Progress) -> None:
        self.target, self.options, self.jobs, self.progress = target, options, jobs, progress
        self.timeout = options.timeout
        self.idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.profile = Profile(kind=options.kind or "unknown")
        self.laws: dict[str, str] = {}  # name → clause
        self.done: dict[str, Check] = {}
        self.probing = Probing()
        self.crashes: list[Check] = []  # the fatal probes that count against the subject
        self.closing = False

    def run(self) -> tuple[Profile, list[Check]]:
        workers: list[Worker] = []
        threads = ThreadPoolExecutor(self.jobs)
        try:
            for _ in range(self.jobs):
                workers.append(worker := Worker(self.target, self.options, self.probing))
                worker.start()
                self.idle.put(worker)
            return self.audit(worker, threads)
        except KeyboardInterrupt:
            self.closing = True
            return replace(self.profile, partial=True), self.checks()
        finally:
            self.closing = True
            for worker in workers:
                worker.stop()
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                worker.close()

    def audit(self, worker: Worker, threads: ThreadPoolExecutor) -> tuple[Profile, list[Check]]:
        try:
            greeting = worker.ready()
        except NeverBound as error:
            note = "It kept dying while it was being probed, so no other clause was checked."
            first = self.probing.deaths[0]
            return Profile(kind=kind_of(first), notes=[note, str(error)]), [crash_check(first)]
        if "finding" in greeting:
            return Profile(**greeting["profile"]), [Check(**greeting["finding"])]
        self.profile, self.laws = Profile(**greeting["profile"]), greeting["laws"]
        self.crashes = [crash_check(self.probing.deaths[number]) for number in greeting["crashes"]]
        for count, _ in enumerate(threads.map(self.check, self.laws), start=1):
            self.progress(count, len(self.laws))
        checks = self.checks()
        for step in ("rivals", "diagnose") if any(c.status in ("fail", "hazard") for c in checks) else ():
            with contextlib.suppress(Died, AuditError):  # the findings stand without their causes
                request = {step: [asdict(check) for check in checks], "timeout": self.timeout}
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
        checks = [
            self.done.get(law) or Check(clause=clause_id, status="inconclusive", detail="interrupted")
            for law, clause_id in self.laws.items()
        ]
        return by_clause([*checks, *self.crashes], () if self.closing else self.options.require)


def pinned_contract(target: str, options: Options) -> tuple[str, list[Line]]:
    """The target's kind, and the settings that pin what probing finds."""
    worker = Worker(target, options, Probing())
    try:
        greeting: dict[str, Any] = worker.ready()
        if "finding" in greeting:
            raise AuditError(f"It has no contract: {greeting['finding']['detail']}")
        return greeting["profile"]["kind"], [
            Line(**line) for line in worker.ask({"pin": True, "timeout": options.timeout})
        ]
    finally:
        worker.close()


def kind_of(death: Died) -> str:
    return str((death.last or {})["kind"])


def crash_check(death: Died) -> Check:
    check = death.as_check("contract.offers")
    if check.status != "fail":
        return check
    return replace(check, diagnosis=f"It {'hangs' if str(death) == HUNG else 'crashes'} on a valid call.")
