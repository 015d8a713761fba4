"""Writes report files whole or not at all."""

import os
import tempfile
from pathlib import Path

from attnspec.core.errors import AuditError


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
