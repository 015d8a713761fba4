"""Writes report files whole or not at all, and never over a file of the user's."""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from glob import escape
from pathlib import Path
from typing import Self

from attnspec.core.errors import AuditError
from attnspec.report.html import to_html
from attnspec.report.model import Report
from attnspec.report.ownership import is_report, is_untouched, name_in_report, sealed

# The shell may have pointed these at a log, which is then added to and not replaced.
DESCRIPTORS = {Path("/dev/stdout"): 1, Path("/dev/stderr"): 2}


@dataclass(frozen=True)
class Outputs:
    """Where one audit's files go."""

    json: Path | None
    html: Path | None
    repro: Path | None
    name: str | None = None  # of the target, if it is one of several

    def named(self, name: str) -> "Outputs":
        """For one of several targets: report.json becomes report.NAME.json, and DIR becomes DIR/NAME."""
        json, html = (
            with_name(path, name) if path and not is_stream(path) and not path.is_dir() else path
            for path in (self.json, self.html)
        )
        return Outputs(json, html, self.repro and self.repro / name, name)

    def withdraw(self) -> None:
        """Remove what an earlier run left here, so that nobody takes it for the result of this one."""
        try:
            earlier = [found for path in (self.json, self.html) if path for found in reports_at(path)]
            earlier += reproducers_in(self.repro) if self.repro else ()
            for path in earlier:
                path.resolve().unlink(missing_ok=True)  # a link stays, and leads to the next report
        except OSError as error:
            raise AuditError(f"Cannot replace {error.filename}: {error.strerror}.") from None

    def prepared(self) -> Self:
        """Refuse a bad path before the audit spends any time."""
        self.withdraw()
        if self.json and self.html and os.path.realpath(self.json) == os.path.realpath(self.html):
            raise AuditError(f"--json and --html both name {self.json}. Give each a file of its own.")
        if self.repro:
            require_folder(self.repro)
        for path in filter(None, (self.json, self.html)):
            require_writable(path)
        return self

    def write(self, report: Report) -> dict[str, str]:
        """Returns what became of each finding's reproducer."""
        report = replace(report, name=self.name)
        if self.json:
            write_report(self.json, report.to_json())
        if self.html:
            write_report(self.html, to_html(report))
        return write_reproducers(report, self.repro) if self.repro else {}


def with_name(path: Path, name: str) -> Path:
    return path.with_name(f"{path.stem}.{name}{path.suffix}")


def is_stream(path: Path) -> bool:
    """A device or a pipe, which keeps nothing that could be lost or go stale."""
    return path in DESCRIPTORS or (path.exists() and not path.is_file() and not path.is_dir())


def reports_at(path: Path) -> Iterator[Path]:
    """Also those for several targets. Each holds its own name, so a user's report.old.json is not one."""
    if is_stream(path) or path.is_dir():
        return
    if is_report(path):
        yield path
    for other in path.parent.glob(f"{escape(path.stem)}.*{escape(path.suffix)}"):
        if other.name == f"{path.stem}.{name_in_report(other)}{path.suffix}":
            yield other


def reproducers_in(folder: Path) -> Iterator[Path]:
    for path in (*folder.glob("repro_*.py"), *folder.glob("*/repro_*.py")):
        for_one_of_several = is_untouched(path, f"{path.parent.name}/{path.name}")
        if for_one_of_several or (path.parent == folder and is_untouched(path, path.name)):
            yield path


def require_writable(path: Path) -> None:
    if path.is_dir():
        raise AuditError(f"Cannot write {path}: it is a folder. Name a file.")
    if is_stream(path):
        return
    if path.exists() and path.stat().st_size and not is_report(path):
        raise AuditError(f"Cannot write {path}: it is not an earlier report. Move it, or name another file.")
    try:
        tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror}.") from None


def write_report(path: Path, text: str) -> None:
    if is_stream(path):
        file = os.dup(DESCRIPTORS[path]) if path in DESCRIPTORS else os.open(path, os.O_WRONLY)
        with os.fdopen(file, "w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
    else:
        require_writable(path)  # again, since a file may have appeared there during the audit
        write_whole(path, text)


def write_whole(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft") as folder:
            draft = Path(folder, path.name)
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")
            draft.replace(path)
    except OSError as error:
        raise AuditError(f"Cannot write {path}: {error.strerror}.") from None


def require_folder(folder: Path) -> None:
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
            path = unused_path(folder, f"repro_{re.sub(r'[^A-Za-z0-9]', '_', check.clause)}")
            place = f"{report.name}/{path.name}" if report.name else path.name
            write_whole(path, sealed(check.reproducer, place))
            outcomes[check.clause] = str(path)
    return outcomes


def unused_path(folder: Path, stem: str) -> Path:
    """Earlier scripts are withdrawn by now, so whatever has the name is the user's."""
    paths = (folder / (f"{stem}_{n}.py" if n > 1 else f"{stem}.py") for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))
