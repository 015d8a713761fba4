"""Tells a library's files from the user's own. Reproducers may carry this source."""

import functools
import sysconfig
from pathlib import Path


@functools.cache
def recorded_in(folder: Path) -> frozenset[str]:
    """What an installer put there, as `pip install --target` and build systems do in folders of any name."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for text in records for line in text.split())


def is_installed(file: Path) -> bool:
    return (
        bool({"site-packages", "dist-packages"} & set(file.parts))
        or file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
        or any(part.name in recorded_in(part.parent) for part in (file, *file.parents))
    )
