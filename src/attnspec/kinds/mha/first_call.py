"""Finds the first call that a module takes: from its example, or else by trying widths and layouts."""

import math
from collections.abc import Iterator
from copy import deepcopy
from itertools import product

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, Source, absent
from attnspec.infer.attempt import takes_no_call
from attnspec.kinds.mha import example
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import Table
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.form import OTHER_LENGTH, find_layout, refusal, sizes_of_matrices, tables_to_try
from attnspec.kinds.mha.handover import note_what_is_kept
from attnspec.kinds.mha.layouts import Grid, Shape

ADVICE = "Give a real call with --example, or its width with --set width=N."
# Channels first come early, because (B, 64, E) would pass for (B, C, L) in a module with 64 channels,
# and (L, E) for a batch of images with one cell each.
GUESSES: tuple[tuple[str, Grid], ...] = (
    *((layout, (5,)) for layout in ("batch_first", "channels_first", "unbatched")),
    *((layout, (length,)) for length in (8, 16, 64, 2) for layout in ("batch_first", "unbatched")),
    *product(("channels_first", "batch_first"), ((2, 4), (4, 4), (8, 8), (14, 14), (16, 16))),
)


def first_call(subject: CalledModule, anchor: MhaCase) -> MhaCase:
    anchor, spelling = learnt_or_guessed(subject, anchor), subject.caller.spelling
    if table := spelling.table:  # of its lookalikes, this one alone has another shape
        width = table.width // 2 if table.form == "half" else table.width
        spelling.table = Table("angles_and_gain", width)
        spelling.table = table._replace(or_gain=not refusal(subject, anchor))
    return anchor


def learnt_or_guessed(subject: CalledModule, anchor: MhaCase) -> MhaCase:
    if (given := subject.options.example) is None:
        return guessed(subject, anchor)
    caller, conventions = subject.caller, subject.conventions
    before = deepcopy(caller.spelling), dict(caller.roles), deepcopy(subject.limits)
    pinned_by = dict(conventions.pinned_by)
    with conventions.supposing():
        try:
            anchor = example.learn(subject, anchor)
            found, failure = dict(conventions), None
        except AuditError as error:
            if given.asked:
                raise
            failure = error
    if failure is None:
        conventions.update(found)
        subject.notes.append(f"its call was learnt from {given}")
        note_what_is_kept(subject)
        return anchor
    caller.spelling, roles, subject.limits = before
    caller.roles.clear()
    caller.roles.update(roles)
    conventions.pinned_by = pinned_by
    subject.notes.append(f"the get_inputs() beside it was not used. {failure}")
    try:
        return guessed(subject, anchor)
    except AuditError as error:
        raise (AuditError(f"{failure}\n{error}") if type(error) is AuditError else error) from None


def guesses(subject: CalledModule) -> Iterator[tuple[str, Grid]]:
    if "layout" not in subject.conventions:
        return iter(GUESSES)
    own = subject.conventions["layout"]
    like = own if own == "channels_first" else "batch_first"
    may_fold = own in ("batch_first", "channels_first")
    return ((own, grid) for layout, grid in GUESSES if layout == like and (may_fold or len(grid) == 1))


def guessed(subject: CalledModule, anchor: MhaCase) -> MhaCase:
    """Try the sizes of its matrices as widths, with each form of rotary table, until a call succeeds."""
    caller, conventions, spelling = subject.caller, subject.conventions, subject.caller.spelling
    caller.require_known_roles()
    sizes = sizes_of_matrices(subject)
    widths = [width] if (width := subject.declared_size("width")) else sizes
    position_axes = ["BL", "L"] if caller.requires("positions") else [None]
    rotary_tables, is_pinned, reasons = tables_to_try(subject, sizes), "layout" in conventions, []
    for layout, grid in list(guesses(subject)):
        is_sequence = len(grid) == 1 and layout != "channels_first"
        length = math.prod(grid)
        if layout == "channels_first" and grid[-1] in sizes:
            continue  # it might take that last axis for its channels
        conventions["layout"] = layout
        spelling.shape = Shape(len(grid), folded=len(grid) > 1, grids={length: grid})
        spelling.own_grid = None if is_sequence else grid
        case = anchor.but(batch=1 if layout == "unbatched" else 2, length=length)
        for axes, table, width in product(position_axes, rotary_tables if is_sequence else [None], widths):
            spelling.table, spelling.positions = table, axes
            alike = (width,) * len(caller.sources)
            for others in dict.fromkeys([alike, *product(sizes, repeat=len(caller.sources))]):
                spelling.widths = (width, *others)
                if not (reason := refusal_either_way(subject, case)):
                    # A second sequence is as long as the first until the layout is known.
                    case = case if subject.limits.allow("self") else case.but(context=length)
                    find_layout(subject, case)
                    return case
                # Why it takes no image is of little help to the owner of a module for sequences.
                if is_sequence or reason.source is Source.FAULT or (is_pinned and layout == "channels_first"):
                    reasons.append(reason)
    raise takes_no_call(subject, reasons, ADVICE)


def refusal_either_way(subject: CalledModule, case: MhaCase) -> Reason | None:
    """With and without a second sequence. If it takes only one of those, the other becomes a limit."""
    alone = refusal(subject, case)
    beside: Reason | None = absent("it takes no second sequence")
    if subject.caller.sources:
        beside = refusal(subject, case.but(context=case.length))
    if not alone and beside:
        subject.limits.refuse("context", because=beside)
    if alone and not beside:
        subject.limits.always["context"] = OTHER_LENGTH
        subject.limits.refuse("self", because=alone)
    return alone if beside else None
