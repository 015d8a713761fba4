"""The parent's side of an isolated audit. It never imports torch."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.report.model import Check, Profile


class Died(Exception):
    """The worker ended without answering."""

    def __init__(self, how: str, last: dict[str, Any] | None) -> None:
        super().__init__(how)
        self.last = last  # the kind and the case that it was running, if it had begun one

    def as_check(self, clause_id: str) -> Check:
        example = {"message": str(self), "case": (self.last or {}).get("case", {})}
        return Check(clause=clause_id, status="fail", cases=1, detail=str(self), counterexample=example)


class Worker:
    def __init__(self, target: str, options: Options, folder: Path) -> None:
        self.target, self.options = target, options
        self.journal, self.log = folder / "journal", folder / "log"
        self.greeting: dict[str, Any] | None = None
        self.start()

    def start(self) -> None:
        self.greeting = None
        self.journal.write_bytes(b"")
        environment = os.environ | {"HYPOTHESIS_STORAGE_DIRECTORY": str(self.log.parent)}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                # -P: a user's own torch.py or random.py must not shadow what the worker imports.
                [sys.executable, "-P", "-m", "attnspec.run.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
            )
        self.send({"target": self.target, "options": asdict(self.options), "journal": str(self.journal)})

    def send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next read tells how it died
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return json.loads(line)
        status = self.process.wait()
        log = self.log.read_text(errors="replace")[-20_000:]
        last = self.journal.read_text().partition("\n")[0]
        if "Timeout (" in log:
            how = f"it did not return within {self.options.timeout:g} s"
        elif status < 0:
            how = f"it crashed the process with {signal.Signals(-status).name}"
        else:
            how = f"it ended the process with status {status}: {log.strip()[-300:]}".removesuffix(": ")
        raise Died(how, json.loads(last) if last else None)

    def ready(self) -> dict[str, Any]:
        if self.greeting is None:
            self.greeting = self.receive()
        if "error" in self.greeting:
            raise AuditError(self.greeting["error"])
        return self.greeting

    def check(self, law: str, clause_id: str) -> Check:
        if self.process.returncode is not None:
            self.stop()
            self.start()
        try:
            self.ready()
            self.send(law)
            return Check(**self.receive())
        except Died as death:
            return death.as_check(clause_id)

    def stop(self) -> None:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError), self.process:  # closes the pipes and reaps it
            pass


def run_in_workers(target: str, options: Options, jobs: int) -> tuple[Profile, list[Check]]:
    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(jobs)
        idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for _ in range(jobs):
            worker = Worker(target, options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(worker.stop)
            idle.put(worker)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        try:
            greeting = worker.ready()
        except Died as death:
            if death.last is None:
                raise AuditError(f"Loading {target} failed: {death}") from None
            kind = death.last["kind"]
            first_core = next(c.id for c in clauses().values() if c.core and c.id.startswith(kind))
            note = "It died while it was being probed, so no other clause was checked."
            return Profile(kind=kind, notes=[note]), [death.as_check(first_core)]

        def check(law: str) -> Check:
            worker = idle.get()
            try:
                return worker.check(law, greeting["laws"][law])
            finally:
                idle.put(worker)

        return Profile(**greeting["profile"]), list(threads.map(check, greeting["laws"]))
