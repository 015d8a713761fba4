"""Finds out which kind of subject an object is, and binds it."""

import importlib
import os
import platform
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch

from attnspec.core.defaults import their_defaults
from attnspec.core.errors import AuditError
from attnspec.core.options import KINDS, Options
from attnspec.core.subject import Subject
from attnspec.inside.modules import evaluating_copy
from attnspec.loading.adapters import applied, first_keyword, take_first_by_position
from attnspec.loading.targets import autograd_function, instantiate, load, notes_on_loading
from attnspec.report.model import Profile


def package_of(kind: str) -> Any:
    """Each kind's package offers `resembles(thing)` and `bind(thing, options)`."""
    return importlib.import_module(f"attnspec.{kind}")


def callable_as_usual(thing: Any, options: Options) -> Any:
    if function := autograd_function(thing):
        return applied(function)
    if isinstance(thing, torch.nn.Module) and any(map(first_keyword, thing.modules())):
        take_first_by_position(thing := evaluating_copy(thing, options.device))
    return thing


def kind_of(thing: Any, options: Options) -> str:
    if options.kind or options.like:
        return options.kind or "attention"
    # Attention is the least particular, so it is asked last.
    for kind in reversed(KINDS):
        if package_of(kind).resembles(thing):
            return kind
    raise AuditError(f"Cannot tell what the target computes. Say so with --as {'|'.join(KINDS)}.")


def bind(thing: Any, options: Options) -> Subject:
    notes = notes_on_loading(thing)
    torch.default_generator.manual_seed(options.seed % 2**63)  # every worker builds the same weights
    with their_defaults():
        thing = instantiate(thing)
    thing = callable_as_usual(thing, options)
    kind = kind_of(thing, options)
    if options.against is not None:
        if kind != "decoder":
            raise AuditError(f"--against compares two decoders, and this target is of kind {kind}.")
        torch.default_generator.manual_seed(options.seed % 2**63)
        original = load(options.against) if isinstance(options.against, str) else options.against
        notes += [note for note in notes_on_loading(original) if note not in notes]
        options = replace(options, against=callable_as_usual(instantiate(original), options))
    subject: Subject = package_of(kind).bind(thing, options)
    subject.notes += notes
    return subject


def profile_of(subject: Subject) -> Profile:
    device = torch.device(subject.options.device)
    return Profile(
        kind=subject.kind,
        conventions=dict(subject.conventions),
        pinned_by=subject.conventions.pinned_by,
        limits=subject.limits.worth_telling(),
        notes=subject.notes,
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: metadata.version(name) for name in ("attnspec", "hypothesis")},
        },
        hardware={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
            "machine": platform.machine(),
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "cores": str(os.cpu_count()),
        },
    )
