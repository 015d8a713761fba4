"""Reads an exported folder's manifest, and trusts nothing in it. Nothing here imports torch."""

import contextlib
import hashlib
import json
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator

from attnspec.core.errors import AuditError

FORMAT_VERSION = 1
MANIFEST, SCHEMA, README, CASES = "manifest.json", "manifest.schema.json", "README.md", "cases"
LARGEST_MANIFEST = 2**24  # bytes
Entry = dict[str, Any]  # one case, as the schema describes it


def shipped(name: str) -> str:
    return resources.files("attnspec.vectors").joinpath(name).read_text(encoding="utf-8")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is the fault of this file. Parsers raise errors of many types."""
    try:
        if not path.is_file():
            raise ValueError("it is not a regular file" if path.exists() else "there is no such file")
        yield
    except Exception as error:
        reason = textwrap.shorten(getattr(error, "strerror", None) or str(error), 300, placeholder="…")
        raise AuditError(f"Cannot use {path}: {reason.rstrip('.')}.") from None


def require_at_most(path: Path, most: int) -> None:
    if (size := path.stat().st_size) > most:
        raise ValueError(f"it is oversized: {size:,} bytes, where {most:,} is the most that it could need")


@dataclass(frozen=True)
class Manifest:
    folder: Path
    cases: list[Entry]

    def file_of(self, case: Entry) -> Path:
        """The case's file, once it is known to be the one that was exported."""
        path: Path = self.folder / case["file"]
        with reading(path), path.open("rb") as file:
            whole = path.stat().st_size == case["bytes"]
            if not whole or hashlib.file_digest(file, "sha256").hexdigest() != case["sha256"]:
                raise ValueError("its size or checksum is not the manifest's. Export the vectors again")
        return path


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        require_at_most(path, LARGEST_MANIFEST)
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error})") from None
        require_our_format(document)
        cases, root = document["cases"], folder.resolve()
        for name, count in Counter(case["id"] for case in cases).items():
            if count > 1:
                raise ValueError(f"{count} cases have the id {name}")
        for case in cases:
            if not (root / case["file"]).resolve().is_relative_to(root):
                raise ValueError(f"the file of {case['id']}, {case['file']}, lies outside the folder")
    return Manifest(folder, cases)


def require_our_format(document: Any) -> None:
    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"its format_version is {version}, but this release reads {FORMAT_VERSION}. Upgrade attnspec"
        )
    for error in Draft202012Validator(json.loads(shipped(SCHEMA))).iter_errors(document):
        # A message begins with the offending value, which may be the whole manifest.
        raise ValueError(f"it breaks the schema at {error.json_path}: {error.message[-200:]}")
