"""Finds the role of a parameter whose name says nothing, by trying it in each."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from attnspec.infer.attempt import refusal
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit, misfit
from attnspec.kinds.attention.subject import Attend

# For each role: the change that puts it to use, and the conventions under which that may be read.
Trials = dict[str, tuple[list[dict[str, Any]], tuple[str, ...]]]
SWITCHES: Trials = {"causal": ([{"causal": True}], ())}
NUMBERS: Trials = {
    "scale": ([{"scale": 0.9}], ()),
    "softcap": ([{"softcap": 0.7}], ()),
    "window": ([{"window": (2, 2)}], ("window", "window_edge", "window_reach")),
}
TENSORS: Trials = {
    "mask": ([{"mask": "random", "mask_axes": axes} for axes in ("BHLS", "LS", "BLS", "BS")], ("mask",)),
    "padding": ([{"padding": "right"}], ("padding",)),
    "bias": ([{"bias": "normal"}], ()),
    "key_lengths": ([{"lengths": "keys"}], ()),
    "sinks": ([{"sinks": "normal"}], ()),
}
# A kernel would write past the end of a tensor that we gave it in one of these.
BUFFERS = ("out", "buf", "work", "scratch", "cache", "table")


def guess_roles(attend: Attend, anchor: AttentionCase) -> None:
    """A parameter gets a role only if the subject is right both with the option and without it."""
    signature = attend.signature
    level = attend.adapt(anchor.but(queries=None, scores="normal"))
    plain = level if not signature.unbound or refusal(attend, level) is None else anchor.but(scores="normal")
    for name in (name for name in signature.unbound if not attend.roles.is_the_users(name)):
        for role, (changes, conventions) in trials_for(name, signature.defaults[name]).items():
            if role in signature.roles:
                continue
            signature.roles[role] = name
            if (
                any(is_right(attend, plain.but(**change), conventions) for change in changes)
                and (misfit(attend, plain) if role == "causal" else least_misfit(attend, plain)) == 0
            ):
                attend.notes.append(f"The parameter {name} behaves as {role}, and was checked as that.")
                break
            del signature.roles[role]


def trials_for(name: str, default: Any) -> Trials:
    if name == "module" or not isinstance(default, int | float | tuple | None):
        return {}
    if isinstance(default, bool):
        return SWITCHES
    if default is None and not any(word in name for word in BUFFERS):
        return NUMBERS | TENSORS
    return NUMBERS if default in (None, 0, -1, (-1, -1)) else {}


def is_right(attend: Attend, case: AttentionCase, conventions: tuple[str, ...]) -> bool:
    for reading in readings(attend, conventions):
        with attend.conventions.supposing(**reading):
            if least_misfit(attend, attend.adapt(case)) == 0:
                return True
    return False


def readings(attend: Attend, conventions: tuple[str, ...]) -> Iterator[dict[str, str]]:
    for values in product(*map(attend.conventions.candidates, conventions)):
        yield dict(zip(conventions, values, strict=True))
