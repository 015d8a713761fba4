"""A worker process: loads the target, then checks the laws that its parent names, a JSON line each."""

import contextlib
import gc
import importlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from attnspec.core.defaults import their_defaults
from attnspec.core.errors import AuditError
from attnspec.core.laws import Law, discover
from attnspec.core.options import Options
from attnspec.core.trial import monitor
from attnspec.diagnose.grouping import diagnose
from attnspec.loading.targets import load
from attnspec.report.model import Check, crash_clause
from attnspec.repro import with_reproducers
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.run.journal import Journal


def with_probe(laws: list[Law], kind: str) -> list[Law]:
    """A crash while probing broke no law, so its reproducer replays the probe."""
    probe = Law(crash_clause(kind), laws[0].cases, lambda subject, case: subject.exercise(case), index=0)
    return [*laws, probe]


def main() -> None:
    # The subject gets the log as its standard output and nothing as its input.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def answer(message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    start = json.loads(requests.readline())
    options = Options(**start["options"])
    monitor.set(journal := Journal(Path(start["journal"]), start["timeout"], start["fatal"]))
    discover()  # before the target can shadow what the laws import
    if options.effort != "quick":
        importlib.import_module("attnspec.search.drawing")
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
        journal.probing = False
        answer(
            {
                "profile": asdict(profile_of(subject)),
                "laws": {name: law.clause for name, law in laws.items()},
                "crashes": journal.crashes(subject),
            }
        )
        for request in map(json.loads, requests):
            journal.timeout = request["timeout"]
            if "law" in request:
                answer(asdict(check(laws[request["law"]], subject)))
            else:
                checks = diagnose([Check(**c) for c in request["diagnose"]], list(laws.values()), subject)
                checks = with_reproducers(checks, with_probe(list(laws.values()), subject.kind), subject)
                answer([asdict(c) for c in checks])
