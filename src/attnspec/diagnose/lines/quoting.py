"""Reads the lines that a finding points at, in the process that loaded them."""

import linecache
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnspec.loading.notebooks import Notebook
from attnspec.report.model import Check


def quoted(check: Check) -> Check:
    return replace(check, source=[quote(place) for place in check.location])


def quote(place: str) -> dict[str, Any]:
    file, _, number = place.rpartition(":")
    if not number.isdecimal():  # a user's law may name any place
        return {"file": place, "cell": None, "line": None, "text": ""}
    cell, line = None, int(number)
    linecache.checkcache(file)  # it may have been edited and reloaded since an earlier audit
    text = linecache.getline(file, line).strip()
    if file.endswith(".ipynb"):  # Python counts the lines of all its cells together
        try:
            cell, line = Notebook.read(Path(file)).places[line - 1]
        except (OSError, ValueError, IndexError):  # it changed during the audit
            cell = None
    return {"file": file, "cell": cell, "line": line, "text": text}
