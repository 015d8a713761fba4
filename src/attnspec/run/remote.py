"""The parent's handle on one worker process, which may die at any moment."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.report.model import Check

MOST_FATAL_PROBES = 4
# Collecting garbage while torch is imported finds none, and takes a tenth of the time.
START = "import gc; gc.disable(); from attnspec.run.worker import main; main()"
# Or glibc returns each large tensor to the system, and the next one pays for fresh pages.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # NumPy too: each worker has one core
HUNG = "it did not return within the timeout"
LAST_WORDS = "attnspec worker: "
KILLED = "the system killed it, most likely for want of memory"


class Died(Exception):
    """The worker ended without answering."""

    def __init__(self, how: str, last: dict[str, Any] | None) -> None:
        super().__init__(how)
        self.last = last  # the kind and the case that it was running, if it had begun one

    def as_check(self, clause_id: str) -> Check:
        case = (self.last or {}).get("case", {})
        if str(self) == KILLED:
            return Check(clause=clause_id, status="inconclusive", detail=f"{KILLED}, on {case}")
        example = {"message": str(self), "case": case}
        return Check(clause=clause_id, status="fail", cases=1, detail=str(self), counterexample=example)


class Worker:
    def __init__(self, target: str, options: Options, folder: Path) -> None:
        self.target, self.options = target, options
        self.journal, self.log = folder / "journal", folder / "log"
        self.greeting: dict[str, Any] | None = None
        self.fatal_probes: list[Died] = []
        self.closed = False
        self.start()

    def start(self) -> None:
        self.greeting = None
        self.journal.write_bytes(b"")
        environment = (
            KEEP_FREED_MEMORY
            | ONE_THREAD
            | os.environ
            | {"HYPOTHESIS_STORAGE_DIRECTORY": str(self.log.parent)}
        )
        if self.options.device == "cpu" and "world_size" in self.options.settings:
            environment["CUDA_VISIBLE_DEVICES"] = ""  # ranks are forked, which CUDA's threads do not survive
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                # -P: a user's own torch.py or random.py must not shadow what the worker imports.
                [sys.executable, "-P", "-c", START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=environment,
                start_new_session=True,  # so that stopping it also stops what the subject started
            )
        if self.closed:  # by another thread, while this one was restarting it
            self.kill()
        fatal = [death.last for death in self.fatal_probes]
        self.send(
            {
                "target": self.target,
                "options": asdict(self.options),
                "journal": str(self.journal),
                "fatal": fatal,
            }
        )

    def send(self, message: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next read tells how it died
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        assert self.process.stdout is not None
        if line := self.process.stdout.readline():
            return json.loads(line)
        status = self.process.wait()
        self.kill()
        with contextlib.suppress(BrokenPipeError), self.process:  # closes the pipes
            pass
        with self.log.open("rb") as file:  # a talkative subject can make it huge
            file.seek(max(0, self.log.stat().st_size - 20_000))
            log = file.read().decode(errors="replace")
        if "Timeout (" in log:
            how = HUNG
        elif LAST_WORDS in log:
            how = log.rpartition(LAST_WORDS)[2].strip()
        elif status == -signal.SIGKILL:
            how = KILLED
        elif status < 0:
            how = f"it crashed the process with {signal.Signals(-status).name}"
        else:
            how = f"it ended the process with status {status}: {log.strip()[-300:]}".removesuffix(": ")
        last = self.journal.read_text().partition("\n")[0]
        raise Died(how, json.loads(last) if last else None)

    def ready(self) -> dict[str, Any]:
        """Wait until the subject is bound. A probe that kills it counts as refused the next time."""
        while self.greeting is None or self.process.returncode is not None:
            if self.process.returncode is not None:
                self.start()
            try:
                self.greeting = self.receive()
            except Died as death:
                if death.last is None or self.closed or len(self.fatal_probes) == MOST_FATAL_PROBES:
                    raise
                self.fatal_probes.append(death)
        if "error" in self.greeting:
            raise AuditError(self.greeting["error"])
        return self.greeting

    def ask(self, request: dict[str, Any]) -> Any:
        self.ready()
        self.send(request)
        return self.receive()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.closed = True
        self.kill()
        self.process.wait()
