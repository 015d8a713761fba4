"""Moves a case of a space to the nearest one that a subject takes."""

from collections.abc import Iterator
from dataclasses import replace

from attnspec.core.cases import Case, Space
from attnspec.core.limits import Limits
from attnspec.core.reasons import absent
from attnspec.core.subject import Subject

MOST_OVER_BUDGET = 100  # a limit such as "as many queries as keys" can turn a cheap case into a huge one


def fit(subject: Subject, case: Case, space: Space, keep: str = "") -> Case | None:
    """The field `keep` is left alone."""
    return fit_inside(subject.limits, subject, case, space, keep)


def fit_to_what_is_owed(subject: Subject, case: Case, space: Space) -> Case | None:
    """The nearest case with no feature that the subject never offered."""
    limits, owed = replace(subject.limits, refused=dict(subject.limits.refused)), subject.owed
    fitted: Case | None = case
    while fitted and (unowed := fitted.features().keys() - owed):
        for feature in sorted(unowed):
            limits.refuse(feature, because=absent("never offered"))
        fitted = fit_inside(limits, subject, fitted, space, keep="")
    return fitted


def fit_inside(limits: Limits, subject: Subject, case: Case, space: Space, keep: str) -> Case | None:
    case = sized(subject, case, space)
    while conflicts := limits.conflicts(case):
        for other in alternatives(subject, case, conflicts, space, keep):
            if len(limits.conflicts(other)) < len(conflicts):
                case = other
                break
        else:
            return None
    affordable = case.work() <= min(limits.most_work, MOST_OVER_BUDGET * space.work)
    return case if affordable and (not space.needs or case.features().keys() >= space.needs) else None


def sized(subject: Subject, case: Case, space: Space) -> Case:
    case = subject.adapt(case)
    trimmed = case.within(min(space.work, subject.limits.most_work))
    return case if trimmed is case else subject.adapt(trimmed)


def alternatives(
    subject: Subject, case: Case, conflicts: list[frozenset[str]], space: Space, keep: str
) -> Iterator[Case]:
    features = case.features()
    wanted = space.needs & features.keys()
    for feature in reversed(features):
        if any(feature in conflict for conflict in conflicts):
            for name in features[feature]:
                for value in space.axes.get(name, ()) if name != keep else ():
                    other = sized(subject, case.but(**{name: value}), space)
                    if other.features().keys() >= wanted:
                        yield other
