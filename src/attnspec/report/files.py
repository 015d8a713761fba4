"""Writes report files whole or not at all."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from attnspec.core.errors import AuditError
from attnspec.report.html import to_html
from attnspec.report.model import Report


@dataclass(frozen=True)
class Outputs:
    """Where one audit's files go."""

    json: Path | None
    html: Path | None
    repro: Path | None

    def named(self, name: str) -> "Outputs":
        """For one of several targets: report.json becomes report.NAME.json, and DIR becomes DIR/NAME."""
        json, html = (
            path.with_name(f"{path.stem}.{name}{path.suffix}")
            if path and (path.is_file() or not path.exists())
            else path
            for path in (self.json, self.html)
        )
        return Outputs(json, html, self.repro and self.repro / name)

    def checked(self) -> Self:
        if self.json and self.html and self.json.resolve() == self.html.resolve():
            raise AuditError(f"--json and --html both name {self.json}. Give each a file of its own.")
        if self.repro:
            require_folder(self.repro)
        for path in filter(None, (self.json, self.html)):
            require_writable(path)
        return self

    def write(self, report: Report) -> dict[str, str]:
        """Returns what became of each finding's reproducer."""
        if self.json:
            write_whole(self.json, report.to_json())
        if self.html:
            write_whole(self.html, to_html(report))
        return write_reproducers(report, self.repro) if self.repro else {}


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
