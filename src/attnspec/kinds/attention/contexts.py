"""How long a context a subject can take without hanging or exhausting the machine."""

import sys
import time

from attnspec.core import device
from attnspec.infer.attempt import refusal
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend

FIRST = 4096
MOST_GROWTH = 2**29  # bytes of peak memory in one step; the next may need four times as much


def peak_memory() -> int:
    import resource  # POSIX only, and only a deep audit comes here

    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return host + device.peak_memory()


def longest_affordable(attend: Attend, case: AttentionCase) -> AttentionCase:
    """Doubles the length for as long as four times the last call's time and memory would do no harm."""
    taken, length = case, FIRST
    while length < case.keys:
        shorter, started, before = case.but(keys=length), time.perf_counter(), peak_memory()
        if refusal(attend, shorter):
            return taken
        too_slow = 4 * (time.perf_counter() - started) > attend.options.timeout / 2
        if too_slow or peak_memory() - before > MOST_GROWTH:
            return shorter
        taken, length = shorter, 2 * length
    return case
