"""The parent's handle on one worker process, which may die at any moment."""

import json
import signal
from dataclasses import asdict, dataclass, field
from time import monotonic
from typing import Any

from attnspec.core.clauses import clause
from attnspec.core.errors import AuditError, EngineError
from attnspec.core.options import Options
from attnspec.report.model import Check
from attnspec.run.process import Home, Process, tell

SECONDS_TO_LOAD = 120.0  # on top of the timeout: imports and weights take longer than any one call
SECONDS_BETWEEN_LOOKS = 0.1
TIMEOUT_AFTER_A_HANG = 3.0  # the verdict is known by then, and many laws may meet the same hang
PATIENT_PROBES = 4  # that may hang in a wrong layout before the right one loses its time to compile
HUNG = "it did not return within the timeout"
LAST_WORDS = "attnspec worker: "
KILLED = "the system killed it, most likely for want of memory"


class Died(Exception):
    """The worker ended without answering."""

    def __init__(self, how: str, last: dict[str, Any] | None) -> None:
        super().__init__(how)
        self.last = last  # the journal's entry, if it had begun a case

    def as_check(self, clause_id: str) -> Check:
        case = (self.last or {}).get("case", {})
        if str(self) == KILLED:
            needed = clause(clause_id).core
            return Check(
                clause=clause_id, status="inconclusive", detail=f"{KILLED}, on {case}", needed=needed
            )
        example = {"message": str(self), "case": case}
        return Check(clause=clause_id, status="fail", cases=1, detail=str(self), counterexample=example)


class NeverBound(AuditError):
    """Probes killed the subject, and it took no other call."""


@dataclass
class Probing:
    """Shared by the workers. The first to be ready finds the contract, and the others sign it."""

    deaths: list[Died] = field(default_factory=list)  # each probe kills only one process
    contract: str | None = None  # pickled, and opened by workers alone


class Worker:
    def __init__(self, target: str, options: Options, probing: Probing) -> None:
        self.target, self.options, self.probing = target, options, probing
        self.home = Home()
        self.journal, self.log = self.home.folder / "journal", self.home.folder / "log"
        self.process: Process | None = None
        self.greeting: dict[str, Any] | None = None
        self.stopped = False

    def start(self) -> None:
        self.greeting = None
        self.journal.write_bytes(b"")
        self.process = Process(self.options, self.home, self.log)
        if self.stopped:  # by another thread, while this one was restarting it
            self.process.kill()
        self.avoided = [death.last for death in self.probing.deaths]
        timeout = self.options.timeout
        if sum(str(death) == HUNG for death in self.probing.deaths) >= PATIENT_PROBES:
            timeout = min(timeout, TIMEOUT_AFTER_A_HANG)
        self.send(
            {
                "target": self.target,
                "options": asdict(self.options),
                "journal": str(self.journal),
                "fatal": self.avoided,
                "timeout": timeout,
            }
        )

    def send(self, message: Any) -> None:
        assert self.process is not None
        tell(self.process.popen, json.dumps(message))

    def receive(self, patience: float = float("inf")) -> Any:
        """The worker times each call itself. `patience` is for a time in which it begins none."""
        assert self.process is not None
        written, since = None, monotonic()
        try:
            while (line := self.process.read_line(SECONDS_BETWEEN_LOOKS)) is None:
                if written != (written := self.journal.stat().st_mtime_ns):
                    since = monotonic()
                elif monotonic() - since > patience:
                    self.end()
                    raise AuditError(
                        f"Loading {self.loaded()} did not finish within {patience:g} s. "
                        "If it is slow rather than stuck, raise --timeout."
                    )
        except EOFError:
            how = self.cause_of_death(self.end())
            last = self.journal.read_text().partition("\n")[0]
            raise Died(how, json.loads(last) if last else None) from None
        answer = json.loads(line)
        if "our error" in answer:
            self.end()
            raise EngineError(answer["our error"])
        return answer

    def loaded(self) -> str:
        return f"{self.target} and {self.options.against}" if self.options.against else self.target

    def cause_of_death(self, status: int) -> str:
        with self.log.open("rb") as file:  # a talkative subject can make it huge
            file.seek(max(0, self.log.stat().st_size - 20_000))
            log = file.read().decode(errors="replace")
        if "Timeout (" in log:
            return HUNG
        if LAST_WORDS in log:
            return log.rpartition(LAST_WORDS)[2].strip()
        if status == -signal.SIGKILL:
            return KILLED
        if status < 0:
            return f"it crashed the process with {signal.Signals(-status).name}"
        return f"it ended the process with status {status}: {log.strip()[-300:]}".removesuffix(": ")

    def ready(self) -> dict[str, Any]:
        """Wait until the subject is bound. A probe that kills it counts as refused the next time."""
        while self.greeting is None or self.process is None:
            if self.process is None:
                self.start()
            self.send({"contract": self.probing.contract})
            try:
                self.greeting = self.receive(patience=self.options.timeout + SECONDS_TO_LOAD)
            except Died as death:
                if death.last is None or self.stopped or self.probing.contract:
                    raise AuditError(f"Loading {self.loaded()} failed: {death}") from None
                if death.last in self.avoided:  # it died between calls, so refusing one did not help
                    raise NeverBound(f"Probing {self.target} failed: {death}") from None
                self.probing.deaths.append(death)
        if "error" in self.greeting:
            raise (NeverBound if self.avoided else AuditError)(self.greeting["error"])
        self.probing.contract = self.greeting.get("contract")
        return self.greeting

    def ask(self, request: dict[str, Any]) -> Any:
        self.ready()
        self.send(request)
        return self.receive()

    def end(self) -> int:
        process, self.process = self.process, None
        return process.end() if process else 0

    def stop(self) -> None:
        """Ends the wait of any thread that is using this worker."""
        self.stopped = True
        if process := self.process:
            process.kill()

    def close(self) -> None:
        self.end()
        self.home.close()
