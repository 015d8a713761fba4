"""Audits a live object in this process, leaving the caller's global state as it was."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from attnspec.core.laws import discover
from attnspec.core.options import Options
from attnspec.report.model import Check, Profile
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check


@contextlib.contextmanager
def like_a_worker() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_num_threads(threads)


def run_inline(thing: Any, options: Options) -> tuple[Profile, list[Check]]:
    with like_a_worker():
        subject = bind(thing, options)
        return profile_of(subject), [check(law, subject) for law in discover() if law.kind == subject.kind]
