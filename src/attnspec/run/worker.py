"""A worker process: loads the target, then checks the laws that its parent names, a JSON line each."""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch

from attnspec.core.cases import Case
from attnspec.core.defaults import their_defaults
from attnspec.core.errors import AuditError
from attnspec.core.laws import discover
from attnspec.core.options import Options
from attnspec.core.targets import load
from attnspec.core.trial import Monitor, monitor
from attnspec.report.model import Check
from attnspec.repro import with_reproducers
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check
from attnspec.run.diagnose import diagnose
from attnspec.run.inline import like_a_worker
from attnspec.run.remote import LAST_WORDS


class Journal(Monitor):
    """Leaves on disk what the parent needs if this process never answers."""

    def __init__(self, path: Path, timeout: float, fatal: list[Any]) -> None:
        self.file = path.open("wb", buffering=0)
        self.timeout = timeout
        self.fatal = {json.dumps(entry) for entry in fatal}  # probes that killed an earlier worker
        self.entry = ""

    def starting(self, case: Case) -> None:
        self.entry = json.dumps({"kind": case.kind, "case": case.recipe()})
        self.file.seek(0)
        self.file.write(self.entry.encode() + b"\n")

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        if self.entry in self.fatal:
            raise RuntimeError("it crashes or hangs")
        # faulthandler's timer needs no interpreter lock, so it also ends a hang in native code.
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

    def lost_device(self, how: str) -> NoReturn:
        os.write(2, f"\n{LAST_WORDS}{how}\n".encode())
        os._exit(1)  # only a new process gets a working device


def main() -> None:
    # The subject gets the log as its standard output and nothing as its input.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    start = json.loads(requests.readline())
    options = Options(**start["options"])
    monitor.set(journal := Journal(Path(start["journal"]), options.timeout, start["fatal"]))
    discover()  # before the target can shadow what the laws import
    if options.effort != "quick":
        importlib.import_module("attnspec.core.search")
    gc.freeze()
    gc.enable()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(like_a_worker(options.device))
            torch.default_generator.manual_seed(options.seed % 2**63)
            with their_defaults():
                thing = load(start["target"])
            known = discover(options.properties)
            subject = bind(thing, options)
        except AuditError as error:
            answer({"error": str(error)})
            return
        laws = {law.name: law for law in known if law.kind == subject.kind}
        answer(
            {"profile": asdict(profile_of(subject)), "laws": {name: law.clause for name, law in laws.items()}}
        )
        for request in map(json.loads, requests):
            journal.timeout = request["timeout"]
            if "law" in request:
                answer(asdict(check(laws[request["law"]], subject)))
            else:
                checks = diagnose([Check(**c) for c in request["diagnose"]], list(laws.values()), subject)
                answer([asdict(c) for c in with_reproducers(checks, list(laws.values()), subject)])
