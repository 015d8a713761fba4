"""Subjects that cannot afford every case: those that compile each new form of call, and slow ones."""

import math
import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from attnspec.core.cases import Case, Space
from attnspec.core.laws import DEEP_PARTS
from attnspec.core.subject import Subject
from attnspec.infer.attempt import refusal
from attnspec.search.fitting import fit

COMPILING, SLOW_CALL = 0.05, 0.008  # seconds, for a small case
FORMS = {"quick": 1, "standard": 2, "deep": 2}  # of call, for each part of a law
VALUES = 10  # for each form
SLOW_CASES = {"quick": 2, "standard": 5, "deep": 5}
SLOW_WORK = 6_000  # samples and heads give way beyond this


def seconds(subject: Subject, case: Case) -> float:
    """Processor time, so that a busy machine does not make a subject look slow."""
    started = time.process_time()
    refusal(subject, case)
    return time.process_time() - started


def detect_pace(subject: Subject, unseen: Iterable[Case]) -> None:
    """`unseen` are small cases of new shapes. All must agree, since any one call may be held up."""
    conventions, effort = subject.conventions, subject.options.effort
    if conventions["framework"] == "jax":
        conventions.setdefault("pace", "compiled")
    if "pace" not in conventions:
        times = [(seconds(subject, case), seconds(subject, case)) for case in map(subject.adapt, unseen)]
        if all(first > COMPILING + 5 * again for first, again in times):
            conventions["pace"] = "compiled"
        elif min(map(min, times)) > SLOW_CALL:
            conventions["pace"] = "slow"
    if subject.pace != "fast":
        parts = DEEP_PARTS if effort == "deep" else 1
        forms, cases = parts * FORMS[effort], parts * SLOW_CASES[effort]
        tried = {
            "compiled": f"It compiles for each new shape, so each law ran at most {forms} of a few shapes, "
            "with many values. Left out: other sizes, most tile edges, shapes of mask and pairs of options",
            "slow": f"It is slow, so each law ran at most {cases} cases, with few heads. "
            "Left out: many sizes, tile edges, values and pairs of options",
        }[subject.pace]
        subject.notes.append(f"{tried}. --effort deep tries more, and --set pace=fast everything.")


def affordable(cases: list[Case], space: Space, subject: Subject) -> list[Case]:
    """What stands in for `cases`, at the subject's pace."""
    pace, effort = subject.pace, subject.options.effort
    if pace == "slow":
        light = (fit(subject, case, replace(space, work=min(space.work, SLOW_WORK))) for case in cases)
        return most_varied(list(filter(None, light)), SLOW_CASES[effort])
    if pace == "compiled":
        shaped = (case if case.trace else in_a_shared_shape(case, space, subject) for case in cases)
        forms = most_varied(list(filter(None, shaped)), FORMS[effort])
        refilled = (form.with_values_of(case) for form, case in product(forms, most_varied(cases, VALUES)))
        return [*forms, *filter(subject.takes, refilled)]
    return cases


def in_a_shared_shape(case: Case, space: Space, subject: Subject) -> Case | None:
    """All laws use the same few shapes, so that each is compiled once."""

    def distance(other: Case) -> float:
        ratios = (abs(math.log(other.size(name) / case.size(name))) for name in case.ladders)
        tied = ((getattr(other, name) is None) != (getattr(case, name) is None) for name in case.ladders)
        untied = any(getattr(other, name) is not None for name in always_tied)
        return sum(ratios) + 4 * sum(tied) + 100 * (untied + (other.dtype not in dtypes))

    always_tied = [name for name in case.ladders if space.axes.get(name) == (None,)]  # the law relies on it
    dtypes, unlimited = space.axes["dtype"], replace(space, work=2**62)
    shaped = sorted((case.but(**shape) for shape in case.shared_shapes()), key=distance)
    fitted = (
        fit(subject, one if one.dtype in dtypes else one.but(dtype=case.dtype), unlimited) for one in shaped
    )
    return next(filter(None, fitted), None)


def most_varied(cases: list[Case], count: int) -> list[Case]:
    """Each is the one with most values that those before it lack."""
    seen: set[tuple[str, object]] = set()
    picked: list[Case] = []
    for _ in range(count if cases else 0):
        picked.append(max(cases, key=lambda case: len(case.recipe().items() - seen)))
        seen.update(picked[-1].recipe().items())
    return list(dict.fromkeys(picked))
