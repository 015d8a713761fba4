"""Audits a live object in this process, leaving the caller's global state as it was."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from attnspec.core import device
from attnspec.core.defaults import our_defaults, without_autocast
from attnspec.core.errors import AlwaysBreaks, owning_our_errors
from attnspec.core.options import Options
from attnspec.diagnose.grouping import diagnose
from attnspec.diagnose.lines.quoting import quoted
from attnspec.loading.discovery import laws_for
from attnspec.report.model import Check, Profile, by_clause
from attnspec.repro import with_reproducers
from attnspec.run.bind import bind, profile_of
from attnspec.run.check import check
from attnspec.run.rivals import with_broken_promises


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


def report_on(error: AlwaysBreaks) -> tuple[Profile, list[Check]]:
    reason = error.reason
    finding = Check(
        clause="contract.offers",
        status="fail",
        detail=f"on every call, it {reason.text}",
        location=[reason.place] * bool(reason.place),
    )
    return Profile(kind=error.kind, notes=["It took no call, so no other clause was checked."]), [
        quoted(finding)
    ]


def run_inline(thing: Any, options: Options) -> tuple[Profile, list[Check]]:
    with owning_our_errors(), like_a_worker(options.device):
        try:
            subject = bind(thing, options)
        except AlwaysBreaks as error:
            return report_on(error)
        laws = laws_for(subject.kind, options.properties)
        checks = by_clause([check(law, subject) for law in laws], options.require)
        checks = diagnose(with_broken_promises(checks, laws, subject), laws, subject)
        return profile_of(subject), with_reproducers(checks, laws, subject)
