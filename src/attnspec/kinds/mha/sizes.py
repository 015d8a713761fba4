"""Finds the lengths, grids and batches that a module takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import nn

from attnspec.core.reasons import Reason, Source, by_fit
from attnspec.infer.attempt import attempt, restrict_sizes
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import LENGTHS, LONGEST_TRIED, MhaCase
from attnspec.kinds.mha.form import SLOW, refusal
from attnspec.kinds.mha.layouts import Grid, Shape, squarest

SIDES = (4, 8, 7, 6, 12, 14, 16, 3, 2)  # of square grids; windows and strides mostly divide one of these
LARGE_SIDE = 16  # beyond the usual windows, and still cheap
Trying = Callable[[CalledModule, MhaCase], Reason | None]


def grids_near(own: Grid, shape: Shape) -> list[Grid]:
    """Sizes to try for an example's grid, with the likeliest of the cheap ones first."""
    rank = len(own)
    squares = [(side,) * rank if rank > 1 else (side**2,) for side in SIDES]
    if rank == 1:  # which may be a square that the module works out, after a class token or not
        squares += [(cells + 1,) for (cells,) in squares]
    parts = [tuple(side // part for side in own) for part in range(16, 1, -1) if math.gcd(*own) % part == 0]
    wider = [(*grid[:-1], 2 * grid[-1]) for grid in (*parts[-2:], own)]
    grids = dict.fromkeys([squarest(8 if rank > 1 else 5, rank), *squares, *parts, *wider])
    return [grid for grid in grids if grid != own and 3 < shape.prefix + math.prod(grid) <= LONGEST_TRIED]


def at_grid(subject: CalledModule, case: MhaCase, grid: Grid) -> MhaCase:
    shape = subject.caller.spelling.shape
    shape.grids[length := shape.prefix + math.prod(grid)] = grid
    is_tied = case.context and not subject.limits.allow("other_length")
    return case.but(length=length, context=length if is_tied else case.context)


def unfit(subject: CalledModule, case: MhaCase) -> Reason | None:
    """Why a size is not taken. Cutting an example's mask may leave a row with no key, which is our doing."""
    if (reason := refusal(subject, case)) or not subject.caller.spelling.kept.followers:
        return reason
    finite = attempt(lambda: subject(case, subject.scene(case), path=SLOW).isfinite().all(), case)
    return None if finite.value else by_fit("the example's values, resized, give no finite output")


def unfit_in_some_batch(subject: CalledModule, case: MhaCase) -> Reason | None:
    """Windows that are folded into the batch may fit their mask in one batch by luck."""
    usual = (1, 2, 3) if subject.caller.spelling.kept.main else (1, 2)  # without an example, 3 is tried later
    batches = subject.limits.sizes.get("batch", usual)
    return next(filter(None, (unfit(subject, case.but(batch=batch)) for batch in batches)), None)


def try_grid(subject: CalledModule, case: MhaCase, grid: Grid, trying: Trying) -> Reason | None:
    """A grid that is smaller than its window may make a module shrink that window for good."""
    before = numbers_in(subject.copy_in(case.dtype))
    reason = trying(subject, at_grid(subject, case, grid))
    if len(grid) == 1 or numbers_in(subject.copy_in(case.dtype)) == before:
        return reason
    own = subject.caller.spelling.own_grid or grid
    own = own if math.prod(own) <= LONGEST_TRIED else (LARGE_SIDE,) * len(own)
    at_home = at_grid(subject, subject.adapt(case.but(batch=1)), own)
    outputs = []
    for _ in range(2):
        outputs.append(attempt(lambda: subject(at_home, subject.scene(at_home)).tolist(), at_home).value)
        subject.start_afresh()
    at_grid(subject, case, grid)
    return reason or (None if outputs[0] == outputs[1] else by_fit("on other grids it changes itself"))


def numbers_in(module: nn.Module) -> list[object]:
    return [value for part in module.modules() for value in vars(part).values() if isinstance(value, int)]


def as_limit(reason: Reason) -> Reason:
    """Only an error that no call excuses counts against a module whose sizes must agree with something."""
    return replace(reason, source=Source.FIT) if reason.source is Source.ACCIDENT else reason


def learn_sizes(subject: CalledModule, anchor: MhaCase) -> None:
    spelling = subject.caller.spelling
    with subject.probing_limits():
        is_sequence = spelling.shape.rank == 1 and not spelling.kept.followers
        own = spelling.own_grid
        if own and is_sequence:  # no window or stride divides both 2 and 3
            is_sequence = not any(refusal(subject, subject.at_length(anchor, length)) for length in (2, 3))
        if own and not is_sequence:
            learn_grids(subject, anchor, own)
    if not own or is_sequence:
        subject.learn_lengths(anchor.but(dtype=subject.dtypes[0]))
    if anchor.batch > 1 and "batch" not in subject.limits.sizes:
        # It may hold a cache for two samples, but one is always owed.
        restrict_sizes(subject, "batch", {1: None, 2: None, 3: refusal(subject, anchor.but(batch=3))})


def learn_grids(subject: CalledModule, anchor: MhaCase, own: Grid) -> None:
    """The usual lengths if it takes them all, and otherwise whatever it takes of those near its own."""
    shape = subject.caller.spelling.shape
    taken, reasons = {anchor.length: shape.grid(anchor.length)}, list[Reason]()
    for grid in grids_to_try(subject, own, reasons):
        length = shape.prefix + math.prod(grid)
        if length not in taken:
            if reason := try_grid(subject, anchor, grid, unfit_in_some_batch):
                reasons.append(reason)
            else:
                taken[length] = grid
    if reasons and min(taken) == 1 and 2 not in taken:
        del taken[1]  # to which anything broadcasts
    shape.grids = taken
    if reasons or shape.prefix:
        faults = [reason for reason in reasons if reason.source is Source.FAULT]
        because = [*faults, *reasons, by_fit(f"{shape.prefix} tokens come before its grid")][0]
        subject.limits.restrict("length", taken, as_limit(because))


def grids_to_try(subject: CalledModule, own: Grid, reasons: list[Reason]) -> Iterator[Grid]:
    """`reasons` grows as the caller tries them."""
    shape, kept = subject.caller.spelling.shape, subject.caller.spelling.kept
    is_capped = bool(kept.followers) and kept.cannot_grow(subject.example)
    most = min(math.prod(own), LONGEST_TRIED) if is_capped else LONGEST_TRIED
    usual = [squarest(cells, shape.rank) for cells in LENGTHS]
    yield from (grid for grid in usual if math.prod(grid) <= most)
    if most < LENGTHS[-1]:
        reasons.append(by_fit("the example's mask or table covers no more"))
    if reasons:
        yield from (grid for grid in (own, *grids_near(own, shape)) if math.prod(grid) <= most)
