"""Writes the reproducer of a gallery fault, and runs it on the fault and on its twin."""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path

import support
from attnspec.loading.discovery import discover, laws_for
from attnspec.loading.targets import load
from attnspec.repro import with_reproducers
from attnspec.repro.build import reproducing
from attnspec.repro.script import loading
from attnspec.run.check import check as checked
from attnspec.run.inline import like_a_worker
from gallery import ROOT
from gallery.judge import bound


def ending(script):
    """What the script exits with or raises; None if it passes."""
    with tempfile.TemporaryDirectory() as folder, like_a_worker(), contextlib.redirect_stdout(None):
        (path := Path(folder, "reproducer.py")).write_text(script, encoding="utf-8")
        try:
            runpy.run_path(str(path), run_name="__main__")
        except (SystemExit, Exception) as error:
            return error
    return None


def outcome(entry, check):
    """The script, and what is wrong with it, if anything is."""
    if not check.counterexample:
        return None, "no script: the finding has no case"
    target, twin = (f"{ROOT}/{one.target}" for one in (entry, entry.twin))
    subject = bound(entry, reproduce=target)
    with like_a_worker():
        [check] = with_reproducers([check], laws_for(entry.kind), subject)
    if (script := check.reproducer) is None:
        return None, f"no script: {check.counterexample['no_reproducer']}"
    if ending(script) is None:
        return script, "passes on the fault"
    kind = reproducing(subject)
    error = ending(script.replace(loading(target, kind)[0], loading(twin, kind)[0]))
    return script, error and f"fails on the twin: {error!r}"


def script_for(target, clause, **options):
    subject = support.bound(load(target), reproduce=target, **options)
    laws = [law for law in discover() if law.clause == clause]
    failure = next(found for law in laws if (found := checked(law, subject)).status == "fail")
    [failure] = with_reproducers([failure], laws, subject)
    assert failure.reproducer, failure.counterexample["no_reproducer"]
    return failure.reproducer


def mended(script, file, source):
    """How the script ends once its subject's file holds `source`."""
    file.write_text(source)
    sys.modules.pop(file.stem, None)
    return ending(script)
