"""A worker process: loads the target, then checks the laws that its parent names, a JSON line each."""

import base64
import gc
import importlib
import json
import os
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnspec.core.defaults import their_defaults
from attnspec.core.errors import AlwaysBreaks, AuditError, EngineError, owning_our_errors
from attnspec.core.laws import Law
from attnspec.core.options import Options
from attnspec.core.subject import Subject
from attnspec.core.trial import monitor
from attnspec.diagnose.grouping import diagnose
from attnspec.loading.discovery import discover, laws_for
from attnspec.loading.targets import load
from attnspec.report.model import Check
from attnspec.repro import with_reproducers
from attnspec.run.bind import Built, build, probe, profile_of, seed, signed
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker, report_on
from attnspec.run.journal import Journal
from attnspec.run.pinning import pinned_lines
from attnspec.run.rivals import with_broken_promises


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
    try:
        with owning_our_errors(), like_a_worker(options.device):
            seed(options)
            with their_defaults():
                thing = load(start["target"])
            discover(options.properties)
            built = build(thing, options)
            subject, greeting = sign(built, json.loads(requests.readline())["contract"], journal)
            laws = laws_for(subject.kind, options.properties)
            answer(greeting | {"laws": {law.name: law.clause for law in laws}})
            for request in map(json.loads, requests):
                journal.timeout = request["timeout"]
                answer(reply(request, subject, laws))
    except AlwaysBreaks as error:
        profile, [finding] = report_on(error)
        answer({"profile": asdict(profile), "finding": asdict(finding)})
    except AuditError as error:
        answer({"our error" if isinstance(error, EngineError) else "error": str(error)})


def sign(built: Built, pickled: str | None, journal: Journal) -> tuple[Subject, dict[str, Any]]:
    """The subject under the contract that another worker found, or else under the one that this one finds."""
    pickled = pickled or base64.b64encode(pickle.dumps(probe(built))).decode()
    journal.probing = False
    subject = signed(built, pickle.loads(base64.b64decode(pickled)))
    return subject, {
        "contract": pickled,
        "profile": asdict(profile_of(subject)),
        "crashes": journal.crashes(subject),
    }


def reply(request: dict[str, Any], subject: Subject, laws: list[Law]) -> Any:
    if "law" in request:
        return asdict(check(next(law for law in laws if law.name == request["law"]), subject))
    if "pin" in request:
        return [asdict(line) for line in pinned_lines(subject)]
    if "rivals" in request:
        checks = with_broken_promises([Check(**one) for one in request["rivals"]], laws, subject)
    else:
        checks = with_reproducers(
            diagnose([Check(**one) for one in request["diagnose"]], laws, subject), laws, subject
        )
    return [asdict(one) for one in checks]
