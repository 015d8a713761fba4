"""The one way to try something on a subject without being stopped by what it does."""

import contextlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Generic, TypeVar

from attnspec.core.cases import Case
from attnspec.core.errors import AlwaysBreaks, AuditError, Discard, Rejected, Undecided
from attnspec.core.raising import is_our_slip
from attnspec.core.reasons import Reason, Source
from attnspec.core.subject import Subject
from attnspec.core.trial import trial

T = TypeVar("T")
NEEDS_A_GPU = re.compile(r"cuda|gpu|nvidia|'CPU' backend|active drivers", re.IGNORECASE)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """At most one of these is set. With none, the action returned None or could not judge the case."""

    value: T | None = None
    refusal: Reason | None = None
    violation: AssertionError | None = None
    skipped: bool = False

    @property
    def failed(self) -> bool | None:
        """None if nothing was judged."""
        return None if self.refusal or self.skipped else self.violation is not None

    def otherwise(self, default: T) -> T:
        return default if self.value is None else self.value


def attempt(action: Callable[[], T], case: Case | None = None) -> Outcome[T]:
    """With a `case`, the action is a trial of its own: seeded, journalled, and in no counterexample."""
    try:
        with contextlib.nullcontext() if case is None else trial(case):
            return Outcome(action())
    except Rejected as rejection:
        return Outcome(refusal=rejection.reason)
    except (Discard, Undecided):
        return Outcome(skipped=True)
    except AssertionError as violation:
        if is_our_slip(violation):
            raise
        return Outcome(violation=violation)


def fails(check: Callable[..., object], *arguments: object) -> bool | None:
    return attempt(lambda: check(*arguments)).failed


def refusal(subject: Subject, case: Case) -> Reason | None:
    """Why the subject does not take `case`. A wrong answer is no refusal: the laws judge it."""
    if limit := subject.limits.against(case.features()):
        return limit.because
    return attempt(lambda: subject.exercise(case), case).refusal


def learn_refusals(
    subject: Subject, anchor: Case, probes: Mapping[str, Mapping[str, Any]], together: int
) -> None:
    """Try each set of `together` features on top of a case that the subject takes."""
    for features in combinations(probes, together):
        changes = {name: value for feature in features for name, value in probes[feature].items()}
        case = subject.adapt(anchor.but(**changes))
        untried = case.features().keys() >= set(features) and not subject.limits.conflicts(case)
        if untried and (reason := refusal(subject, case)):
            subject.limits.refuse(*features, because=reason)


def restrict_sizes(subject: Subject, name: str, outcomes: Mapping[int, Reason | None]) -> None:
    """Keep to the sizes that were not refused. An accident between two of those is a fault."""
    taken = [size for size, reason in outcomes.items() if reason is None]
    if len(taken) == 2 and min(taken) == 1 and 2 < max(taken) < max(outcomes):
        taken.remove(1)  # it is made for one size, to which a 1 merely broadcasts
    reasons = [
        replace(reason, source=Source.FAULT, text=f"{reason.text}, at {name} {size}, between sizes that work")
        if reason.source is Source.ACCIDENT and min(taken) < size < max(taken)
        else reason
        for size, reason in sorted(outcomes.items())
        if reason
    ]
    if reasons:
        subject.limits.restrict(name, taken, max(reasons, key=lambda reason: reason.source is Source.FAULT))


def nearest(reasons: Iterable[Reason]) -> Reason | None:
    """The refusal that came nearest to working: the earliest of those that got furthest in its code."""
    return max(reasons, key=lambda reason: (reason.source is Source.FAULT, reason.progress), default=None)


def takes_no_call(subject: Subject, reasons: list[Reason], advice: str) -> AuditError:
    """The error for a subject that refused every probe. `advice` is for when its error suggests no step."""
    if (reason := nearest(reasons)) is None:
        return AuditError("The settings leave no call to try. Allow another dtype or size.")
    if reason.source is Source.FAULT:
        return AlwaysBreaks(subject.kind, reason)
    if reason.text.startswith(("raises ImportError", "raises ModuleNotFoundError")):
        advice = "Install what it imports."
    elif subject.options.device == "cpu" and NEEDS_A_GPU.search(reason.text):
        advice = "It seems to need a GPU: pass --device cuda."
    return AuditError(
        f"As {subject.kind}, it took none of the {len(reasons)} calls tried. "
        f"The nearest to working: it {reason}\n{advice}"
    )
