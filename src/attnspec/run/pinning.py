"""A contract as the lines of `[tool.attnspec]` that hold a later version of the subject to it."""

from collections.abc import Iterator

from attnspec.core.options import DTYPES
from attnspec.core.reasons import Reason, Source
from attnspec.core.subject import Subject
from attnspec.infer.roles import NO_ROLE
from attnspec.report.toml import Line


def origin(because: Reason | None) -> str:
    return f"{because.source}: {because}" if because else Source.FIT


def pinned_lines(subject: Subject) -> Iterator[Line]:
    contract, settings = subject.contract(), subject.options.settings
    for role in contract.roles:
        yield Line(f"role.{role.name}", role.value, origin(role.because))
    for parameter in contract.unexercised:
        if parameter not in subject.roles.values():
            yield Line(f"role.{parameter}", NO_ROLE, "not exercised")
    for choice in contract.conventions:
        yield Line(choice.name, choice.value, origin(choice.because))
    if "pace" in subject.choices and "pace" not in subject.conventions:
        yield Line("pace", subject.pace, origin(None))
    for name in (*subject.declarable, "without"):
        if name in settings:
            yield Line(name, settings[name], Source.USER)
    taken = [feature for feature in (*DTYPES, *subject.features) if not subject.limit_on(feature)]
    yield Line("takes", taken, "losing one of these fails, alone or together with another")
    together = [
        limit for limit in contract.limits if len(limit.features) > 1 and limit.features <= set(taken)
    ]
    pairs = {"+".join(sorted(limit.features)): origin(limit.because) for limit in together}
    yield Line("refuses", list(pairs), "except for these", list(pairs.values()))
    for sizes in contract.sizes:
        yield Line(f"sizes.{sizes.name}", list(sizes.taken), origin(sizes.because))
    for limit in contract.limits:
        if len(limit.features) == 1 and limit.because.source not in (Source.ABSENCE, Source.USER):
            yield Line("", "", f"not taken: {limit.name}; {origin(limit.because)}")
