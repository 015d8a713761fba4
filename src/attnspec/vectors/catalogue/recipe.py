"""What describes one fixed case, of either kind."""

import zlib
from dataclasses import dataclass

from attnspec.core.cases import Case


@dataclass(frozen=True)
class Recipe:
    id: str
    clause: str
    note: str
    case: Case
    conventions: dict[str, str]


SINGLE, USUAL, WIDE = ("float32",), ("float32", "float16", "bfloat16"), ("float32", "float64")
BOTH_SIZES = ("float32", "float16")


def seed_of(name: str) -> int:
    return zlib.crc32(name.encode())
