"""Writes report files whole or not at all."""

import os
import re
import tempfile
from pathlib import Path

from attnspec.core.errors import AuditError
from attnspec.report.model import Report


def require_writable(path: Path) -> None:
    """Refuse a bad path before the audit spends any time."""
    if path.is_dir():
        raise AuditError(f"Cannot write {path}: it is a folder. Name a file.")
    if path.exists() and not path.is_file():
        return  # a device or a pipe, such as /dev/stdout
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror}.") from None


def write_whole(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def require_folder(folder: Path) -> None:
    """Make `folder`, and refuse a bad one before the audit spends any time."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise AuditError(f"Cannot write into {folder}: {error.strerror}. Name a folder.") from None


def write_reproducers(report: Report, folder: Path) -> dict[str, str]:
    """One script for each finding that has one. Returns what became of each finding."""
    outcomes = {}
    for check in (finding.check for finding in report.findings):
        outcomes[check.clause] = "this finding has no reproducer"
        if check.reproducer:
            path = folder / f"repro_{re.sub(r'[^A-Za-z0-9]', '_', check.clause)}.py"
            write_whole(path, check.reproducer)
            outcomes[check.clause] = str(path)
    return outcomes
