"""Audits a live object in this process, leaving the caller's global state as it was."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from attnspec.core import device
from attnspec.core.defaults import our_defaults, without_autocast
from attnspec.core.laws import discover
from attnspec.core.options import Options
from attnspec.diagnose.grouping import diagnose
from attnspec.report.model import Check, Profile, by_clause
from attnspec.repro import with_reproducers
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check


@contextlib.contextmanager
def like_a_worker(device_name: str = "cpu") -> Iterator[None]:
    device.require(device_name)
    with (
        device.as_current(device_name),
        our_defaults(),
        without_autocast(device_name),
        torch.random.fork_rng(devices=device.in_use()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def run_inline(thing: Any, options: Options) -> tuple[Profile, list[Check]]:
    with like_a_worker(options.device):
        subject = bind(thing, options)
        laws = [law for law in discover(options.properties) if law.kind == subject.kind]
        checks = by_clause([check(law, subject) for law in laws])
        return profile_of(subject), with_reproducers(diagnose(checks, laws, subject), laws, subject)
