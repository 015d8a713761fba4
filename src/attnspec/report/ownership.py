"""Tells the files that attnspec wrote, which it may replace or remove, from the user's."""

import hashlib
import json
import re
from pathlib import Path

LARGEST_REPORT = 2**26  # bytes; far above any report, and spares reading a checkpoint named by mistake
PAGE = re.compile(
    r'<!doctype html>\n<html lang="en">\n<head>\n(?:<meta .*\n)+<title>(?:conforms|violates|inconclusive): '
)
NAME_IN_PAGE = re.compile(r'^<meta name="attnspec-name" content="(.*)">$', re.MULTILINE)
SEAL = "\n# Unless it is edited or renamed, attnspec removes this file at its next run: "


def text_of(path: Path) -> str:
    """Empty if the file cannot be one of ours."""
    try:
        return path.read_text("utf-8") if path.is_file() and path.stat().st_size <= LARGEST_REPORT else ""
    except (OSError, UnicodeDecodeError):
        return ""


def name_in_report(path: Path) -> str | None:
    """None unless the file is a report. Empty unless it was written for one of several targets."""
    text = text_of(path)
    if PAGE.match(text) and "<h2>Every clause</h2>" in text:
        return match[1] if (match := NAME_IN_PAGE.search(text)) else ""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(document, dict) and document.keys() >= {"format_version", "verdict", "target", "checks"}:
        return str(document.get("name") or "")
    return None


def is_report(path: Path) -> bool:
    return name_in_report(path) is not None


def sealed(script: str, place: str) -> str:
    """The script, ending in a checksum of itself and of its `place` in the folder of reproducers."""
    checksum = hashlib.sha256(f"{place}\n{script}".encode(errors="backslashreplace")).hexdigest()[:16]
    return f"{script}{SEAL}{checksum}\n"


def is_untouched(path: Path, place: str) -> bool:
    text = text_of(path)
    return not path.is_symlink() and text == sealed(text.rpartition(SEAL)[0], place)
