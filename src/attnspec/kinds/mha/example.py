"""Learns from a real call how a module lays out its tokens, and makes that call as small as it allows."""

import math
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import AlwaysBreaks, AuditError, Misshapen
from attnspec.core.reasons import Reason, Source, by_fit
from attnspec.infer.attempt import attempt
from attnspec.inside.arguments import is_float
from attnspec.inside.weights import weights_of
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import LONGEST_TRIED, MhaCase
from attnspec.kinds.mha.form import mixes_along_the_batch, refusal
from attnspec.kinds.mha.handover import hand_over
from attnspec.kinds.mha.kept import (
    Follower,
    Kept,
    choices,
    followers_of_the_batch,
    grid_among,
    links_to_length,
)
from attnspec.kinds.mha.layouts import Grid, Shape
from attnspec.kinds.mha.sizes import (
    Trying,
    as_limit,
    at_grid,
    grids_near,
    try_grid,
    unfit,
    unfit_in_some_batch,
)

MOST_TOKENS = 8 * LONGEST_TRIED  # in a whole batch, for the example to be run as it is
Axes = tuple[int, Grid, int]  # the batch, the sides and the width


def learn(subject: CalledModule, anchor: MhaCase) -> MhaCase:
    """Start by keeping all its arguments. Those of known role are handed over once that call works."""
    caller, conventions = subject.caller, subject.conventions
    main = main_argument(subject)
    if main != caller.roles["x"]:
        caller.roles.assign("x", main, by_fit("the example"))
    roles = {role: name for role, name in caller.roles.items() if role != "x" and name != main}
    caller.roles.clear()
    caller.roles["x"] = main
    caller.spelling.by_position = subject.bound_example[1]
    sources, caller.spelling.sources = [name for name in caller.sources if name != main], []
    layouts = layouts_of(subject, subject.example[main])
    with subject.probing_limits():
        # A layout in which no other size works may be the wrong one, if there is another.
        cases = (in_layout(subject, anchor, layout, or_own=len(layouts) == 1) for layout in layouts)
        case = next(filter(None, cases), None) or in_layout(subject, anchor, layouts[0], or_own=True)
        assert case
        is_open = conventions["layout"] == "batch_first" and "layout" not in conventions.pinned_by
        if is_open and subject.example[main].ndim == 3 and mixes_along_the_batch(subject, case):
            case = in_layout(subject, anchor, "sequence_first", or_own=True)
            assert case
        case = hand_over(subject, case, roles, sources)
        if subject.limits.sizes.pop("batch", None):  # perhaps for the sake of an argument that is now ours
            batch, *_ = axes_of(subject.example[main], conventions["layout"])
            case = with_few_samples(subject, case.but(batch=batch))
        return case


def main_argument(subject: CalledModule) -> str:
    """The one named as the tokens, or else the first that could be."""
    example, named = subject.example, subject.roles["x"]
    for least in (3, 2):
        able = [name for name, value in example.items() if is_float(value) and value.ndim >= least]
        if able := [name for name in able if name == named or not subject.roles.is_the_users(named)]:
            if not example[main := named if named in able else able[0]].numel():
                raise AuditError(f"Cannot use {subject.options.example}: its {main} is empty.")
            return main
    given = ", ".join(f"{name} is {described(value)}" for name, value in example.items()) or "it is empty"
    raise AuditError(
        f"Cannot use {subject.options.example}: the tokens must be a floating-point tensor "
        f"with two axes or more, but {given}."
    )


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"of type {type(value).__name__}"


def axes_of(x: Tensor, layout: str) -> Axes:
    first, *rest = x.shape
    if layout == "unbatched":
        return 1, (first,), rest[0]
    if layout == "sequence_first":
        return rest[0], (first,), rest[1]
    return (first, (*rest[1:],), rest[0]) if layout == "channels_first" else (first, (*rest[:-1],), rest[-1])


def layouts_of(subject: CalledModule, x: Tensor) -> list[str]:
    """Those whose channels some weight takes, the likeliest first."""
    possible = {2: ["unbatched"], 3: ["batch_first", "channels_first", "sequence_first"]}
    layouts = possible.get(x.ndim, ["batch_first", "channels_first"])
    conventions = subject.conventions
    if pin := conventions.pinned_by.get("layout"):
        if conventions["layout"] in layouts and (x.ndim == 3 or pin.source is Source.USER):
            return [conventions["layout"]]
        if pin.source is Source.USER:
            raise AuditError(f"layout={conventions['layout']} does not suit an example of {described(x)}.")
        del conventions.pinned_by["layout"]  # which speaks of sequences
    layouts = layouts[:2]
    matrices = [weight for weight in weights_of(subject.module).values() if weight.ndim > 1]
    layers = (
        part for part in subject.module.modules() if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d)
    )
    first = next(layers, None)
    if (x.ndim > 3 and first is None) or not isinstance(first, nn.Linear | None):
        layouts.reverse()
    widths = {weight.shape[1] for weight in matrices}
    return [layout for layout in layouts if axes_of(x, layout)[2] in widths] or layouts


def in_layout(subject: CalledModule, anchor: MhaCase, layout: str, *, or_own: bool) -> MhaCase | None:
    """A small call that works in this layout: at another length, `or_own` at that of the example."""
    spelling, example, main = subject.caller.spelling, subject.example, subject.roles["x"]
    batch, sides, width = axes_of(example[main], layout)
    kept = spelling.kept = Kept([name for name in example if name != main], main)
    values, length = kept.values(example), math.prod(sides)
    own = (len(sides) == 1 and grid_among(values, length)) or sides
    spelling.shape = Shape(len(own), folded=len(sides) > 1, prefix=length - math.prod(own))
    spelling.widths, spelling.own_grid, subject.conventions["layout"] = (width,), own, layout
    subject.limits.sizes.pop("batch", None)
    case = at_grid(subject, anchor.but(batch=batch), own)
    if length <= LONGEST_TRIED:
        if batch * length <= MOST_TOKENS and (reason := find_output(subject, case)):
            raise refused(subject, reason)
        case = with_few_samples(subject, case)
        return resized(subject, case, unfit_in_some_batch) or (case if or_own else None)
    smaller = resized(subject, case, find_output)
    return with_few_samples(subject, smaller or case) if smaller or or_own else None


def resized(subject: CalledModule, case: MhaCase, trying: Trying) -> MhaCase | None:
    """The first other grid that it takes, with the sizes in its other arguments that must follow."""
    shape, kept = subject.caller.spelling.shape, subject.caller.spelling.kept
    own = shape.grid(case.length)
    links = list(links_to_length(kept.values(subject.example), case.length, own))
    best: tuple[list[Grid], list[Follower]] = [], kept.followers
    for followers in choices(links, kept.followers):
        kept.followers = followers
        most = math.prod(own) if kept.cannot_grow(subject.example) else math.inf
        grids = (grid for grid in grids_near(own, shape) if math.prod(grid) < most)
        taken = list(islice((grid for grid in grids if not try_grid(subject, case, grid, trying)), 2))
        if len(taken) > len(best[0]):
            best = taken, followers
        if len(taken) == 2:  # a wrong follower may suit one size by luck
            break
    taken, kept.followers = best
    found = at_grid(subject, case, [*taken, own][0])
    return found if taken and not trying(subject, found) else None


def with_few_samples(subject: CalledModule, case: MhaCase) -> MhaCase:
    """Learn which batches it takes. That of `case` is the example's, and is tried only if need be."""
    kept, layout = subject.caller.spelling.kept, subject.conventions["layout"]
    reasons: dict[int, Reason | None] = {1: None}
    if layout != "unbatched":
        axes = (1, 0) if layout == "sequence_first" else (0,)
        sets = followers_of_the_batch(kept.values(subject.example), case.batch, axes, kept.followers)
        for followers in sets:
            kept.followers = followers
            if not find_output(subject, case.but(batch=2 if case.batch == 3 else 3)):
                break
        else:
            kept.followers = sets[0]
            if reason := find_output(subject, case):
                raise refused(subject, reason)
        reasons = {batch: unfit(subject, case.but(batch=batch)) for batch in (1, 2, 3)}
    elif reason := find_output(subject, case):
        raise refused(subject, reason)
    taken = [batch for batch, reason in reasons.items() if not reason]
    if reason := next(filter(None, reasons.values()), None):
        subject.limits.restrict("batch", taken if 2 in taken else [*taken, case.batch], as_limit(reason))
    elif layout == "unbatched":
        subject.limits.restrict("batch", [1], by_fit("it takes no batch"))
    return subject.adapt(case.but(batch=2))


def find_output(subject: CalledModule, case: MhaCase) -> Reason | None:
    """How its output lies. A refusal says why it gave none."""
    shape = subject.caller.spelling.shape
    for output in ("alike", "rows", "pooled"):
        shape.output = output
        outcome = attempt(lambda: subject.exercise(case), case)
        if not isinstance(outcome.violation, Misshapen):
            break
    return refusal(subject, case) if outcome.violation else outcome.refusal


def refused(subject: CalledModule, reason: Reason) -> AuditError:
    if reason.source is Source.FAULT:
        return AlwaysBreaks(subject.kind, reason)
    given = [f"{name}: {described(x)}" for name, x in subject.example.items() if torch.is_tensor(x)]
    return AuditError(f"Given {subject.options.example} ({', '.join(given)}), the module {reason}")
