"""Shortcuts that the engine's tests share."""

import contextlib
import io
import subprocess
import sys

import pytest

from attnspec.cli import app
from attnspec.core.options import Options
from attnspec.loading.discovery import laws_for
from attnspec.report.model import merged
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker


def bound(thing, **options):
    with like_a_worker():
        return bind(thing, Options(**options))


def check_clause(thing, clause, **options):
    """The result of one clause, without the cost of a whole audit."""
    subject = bound(thing, **options)
    with like_a_worker():
        return merged([check(law, subject) for law in laws_for(subject.kind) if law.clause == clause])


def run_cli(*arguments, cwd=None):
    command = [sys.executable, "-P", "-m", "attnspec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)


def run_here(*arguments):
    """Like `run_cli`, without the cost of a new process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ended:
        app(list(map(str, arguments)))
    return subprocess.CompletedProcess(arguments, ended.value.code, out.getvalue(), err.getvalue())
