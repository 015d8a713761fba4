"""A worker's record of each call, and its way around the probes that killed earlier workers."""

import contextlib
import faulthandler
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from attnspec.core.cases import Case
from attnspec.core.errors import Discard, Rejected, Violation
from attnspec.core.reasons import Reason, Source, absent
from attnspec.core.subject import Subject
from attnspec.core.trial import Monitor, current_trial, monitor, trial
from attnspec.run.remote import LAST_WORDS

# Each death costs a new process, and a rank has hundreds of probes. No rank has more layouts than this.
MOST_DEATHS_IN_A_ROW = 4
FATAL = Reason(Source.REFUSAL, "crashes or hangs")  # `crashes` says which of these count against it
Tensors = dict[str, tuple[str, tuple[int, ...]]]  # the dtype and shape of each tensor among the arguments
Form = tuple[tuple[str, str, int], ...]  # their names, dtypes and ranks


def tensors_of_call(index: int) -> Tensors:
    running = current_trial.get()
    call = running.calls[index] if running and running.calls else {}
    return {name: (x["dtype"], tuple(x["shape"])) for name, x in call.items() if isinstance(x, dict)}


def layout_of(tensors: Tensors) -> tuple[int, ...]:
    """For one and the same case, the first tensor's shape tells the layouts apart."""
    return next((shape for _, shape in tensors.values()), ())


@dataclass(frozen=True)
class FatalProbe:
    number: int  # in the parent's list
    case: Case
    first_call: Tensors
    fatal_call: Tensors


class Journal(Monitor):
    """Leaves on disk what the parent needs if this process never answers."""

    def __init__(self, path: Path, timeout: float, fatal: list[Any]) -> None:
        self.file = path.open("wb", buffering=0)
        self.timeout = timeout
        self.fatal = {json.dumps(entry): number for number, entry in enumerate(fatal)}
        self.case: Case | None = None
        self.entry: dict[str, Any] = {}
        self.calls = 0  # in this case
        self.probing = True
        self.avoided: list[FatalProbe] = []
        self.answered: set[Form] = set()
        self.deaths_in_a_row: Counter[Form] = Counter()

    def write(self, **call: object) -> str:
        line = json.dumps(self.entry | call)
        self.file.seek(0)
        self.file.write(line.encode() + b"\n")
        return line

    def starting(self, case: Case) -> None:
        self.case, self.calls = case, 0
        self.entry = {"kind": case.kind, "case": case.recipe()}
        self.write()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with self.probe() if self.probing else contextlib.nullcontext():
            # faulthandler's timer needs no interpreter lock, so it also ends a hang in native code.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()

    @contextlib.contextmanager
    def probe(self) -> Iterator[None]:
        """Refuses, in the subject's place, a call that is known or all but certain to be fatal."""
        tensors = tensors_of_call(-1)
        form = tuple((name, dtype, len(shape)) for name, (dtype, shape) in tensors.items())
        self.calls += 1
        if self.case and (line := self.write(call=self.calls, tensors=tensors)) in self.fatal:
            self.avoided.append(FatalProbe(self.fatal[line], self.case, tensors_of_call(0), tensors))
            self.deaths_in_a_row[form] += 1
            raise Rejected(FATAL)
        if form not in self.answered and self.deaths_in_a_row[form] >= MOST_DEATHS_IN_A_ROW:
            raise Rejected(FATAL)
        self.deaths_in_a_row[form] = 0
        yield
        self.answered.add(form)

    def crashes(self, subject: Subject) -> list[int]:
        """The fatal probes that were calls in the form that the bound subject takes."""
        ranks = {(name, rank) for form in self.answered for name, _, rank in form}
        names = {name for name, _ in ranks}

        def counts(probe: FatalProbe) -> bool:
            given = {(name, len(shape)) for name, (_, shape) in probe.fatal_call.items() if name in names}
            if not given <= ranks:
                return False
            if "layout" not in subject.choices or not probe.first_call:  # nothing more to tell it by
                return True
            return layout_of(first_call(subject, probe.case)) == layout_of(probe.first_call)

        return sorted({probe.number for probe in self.avoided if counts(probe)})

    def lost_device(self, how: str) -> NoReturn:
        os.write(2, f"\n{LAST_WORDS}{how}\n".encode())
        os._exit(1)  # only a new process gets a working device


class DryRun(Monitor):
    def calling(self) -> NoReturn:
        raise Rejected(absent("this call is only looked at"))


def first_call(subject: Subject, case: Case) -> Tensors:
    """What the bound subject would be given for `case`, or nothing if its layout cannot hold the case."""
    with contextlib.ExitStack() as stack:
        stack.callback(monitor.reset, monitor.set(DryRun()))
        stack.enter_context(trial(case))
        # A layout that lacks an axis of the case fails in arranging the tensors.
        with contextlib.suppress(Rejected, Violation, Discard, RuntimeError, ValueError):
            subject.exercise(case)
        return tensors_of_call(0)
