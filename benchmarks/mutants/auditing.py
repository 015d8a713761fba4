"""Audits mutants, each in a forked child so that nothing passes from one to the next."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path

from attnspec import AuditError, audit
from benchmarks.mutants.mutant import Mutant, applied
from benchmarks.mutants.subject import Subject

SHOWN = 3  # how many lines a reader is taken to look at


@dataclass(frozen=True)
class Result:
    subject: str
    mutant: Mutant | None
    outcome: str  # a verdict, "refused" for an AuditError, "crashed" or "timed out"
    detail: str = ""
    shown: list[str] = field(default_factory=list)

    @property
    def noticed(self) -> bool:
        return self.outcome == "violates"

    @property
    def shows_line(self) -> bool:
        return self.shows(self.mutant.line, self.mutant.line)

    @property
    def shows_statement(self) -> bool:
        return self.shows(*self.mutant.span)

    def shows(self, first: int, last: int) -> bool:
        places = (place.rpartition(":") for place in self.shown)
        return self.noticed and any(
            Path(file).resolve() == Path(self.mutant.file).resolve() and first <= int(line) <= last
            for file, _, line in places
        )


def audited(subject: Subject, mutant: Mutant | None) -> Result:
    """In this process. With no mutant, the subject as it is."""
    given = {"example": subject.example} if subject.needs_example else {}
    with applied(mutant) if mutant else contextlib.nullcontext():
        try:
            report = audit(subject.build(), **given)
        except AuditError as error:
            return Result(subject.name, mutant, "refused", str(error))
    found = [finding.check for finding in report.findings]
    shown = list(dict.fromkeys(place for check in found for place in check.location))[:SHOWN]
    detail = "; ".join(f"{check.clause}: {check.detail}" for check in found or report.undecided)
    return Result(subject.name, mutant, report.verdict, detail, shown)


def answer(pipe: Connection, subject: Subject, mutant: Mutant | None) -> None:
    pipe.send(audited(subject, mutant))


def audited_apart(
    subject: Subject, mutants: Iterable[Mutant | None], jobs: int = 1, seconds: float = 300
) -> Iterator[Result]:
    """The results as they come."""
    context, waiting, running = multiprocessing.get_context("fork"), list(mutants), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            mutant, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=answer, args=(theirs, subject, mutant), daemon=True)
            child.start()
            theirs.close()
            running[ours] = child, mutant, time.monotonic() + seconds
        oldest = next(iter(running))
        ready = wait(list(running), timeout=max(0, running[oldest][2] - time.monotonic()))
        for pipe in ready or [oldest]:
            child, mutant, _ = running.pop(pipe)
            try:
                result = pipe.recv() if ready else Result(subject.name, mutant, "timed out")
            except EOFError:
                result = Result(subject.name, mutant, "crashed")
            child.kill()
            child.join()
            pipe.close()
            yield result
