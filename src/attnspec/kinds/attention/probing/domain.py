"""Learns which features a function takes, and where. Only raising counts: a wrong answer is never a limit."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

from attnspec.core.options import DTYPES
from attnspec.core.reasons import Reason, Source, by_fit, gap
from attnspec.infer.attempt import nearest, refusal
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.options import (
    OPTIONS,
    PARTS,
    TABLE,
    Changes,
    Option,
    Probe,
    full_cache,
    rectangle,
)
from attnspec.kinds.attention.subject import Attend

Probes = dict[str, Changes]  # for each feature that it takes, the changes to the base that call for it
# Taking one of these says little about the rest of its option, so none of them stands for it.
EDGES = ("zero_window", "nonpositive_scale", "negative_offset", "empty_sequences", "bias_backward")


def ways_to_ask() -> dict[str, Sequence[Probe]]:
    """An option can be asked for in the way of any of its parts."""
    ways: dict[str, Sequence[Probe]] = {dtype: [{"dtype": dtype}] for dtype in DTYPES}
    for row in TABLE:
        parts = row.parts if isinstance(row, Option) else ()
        ways[row.name] = [*row.probes, *(p for part in parts if part.name not in EDGES for p in part.probes)]
        ways |= {part.name: part.probes for part in parts}
    return {name: probes for name, probes in ways.items() if probes}


WAYS = ways_to_ask()
# In a pair, these are tried only once their option's usual way is refused. A mask is tried in each encoding.
UNPAIRED = {
    "mask",
    "chunk",
    "spare_keys",
    "overhang",
    "short_keys",
    *(p.name for p in OPTIONS["window"].parts),
}
# Conventions that change how an option is passed, so that only a refusal tells them apart.
SPELLINGS = ("window", "dropout")


def learn(attend: Attend, base: AttentionCase) -> Probes:
    """Try each feature alone and each pair of them."""
    limits, probes = attend.limits, {}
    refuse_what_has_no_parameter(attend)
    for name in WAYS:
        if name in PARTS and not limits.allow(PARTS[name][1].name):
            continue
        changes = find_spelling(attend, base, name) if name in SPELLINGS else find_domain(attend, base, name)
        if changes is not None:
            probes[name] = changes
    if not limits.allow("more_keys") and not limits.allow("more_queries"):
        limits.refuse("cross", because=by_fit("it needs as many queries as keys"))
    if attend.pace != "compiled":
        for first, second in combinations((name for name in probes if name not in UNPAIRED), 2):
            learn_pair(attend, base, probes, first, second)
    return probes


def refuse_what_has_no_parameter(attend: Attend) -> None:
    for name in ("offset", "window", "eval"):  # a module in eval mode may still obey an explicit rate
        if not OPTIONS[name].roles.keys() & attend.roles.keys():
            attend.limits.refuse(name, because=attend.signature.absence)
    if "causal" not in attend.roles and attend.conventions["causality"] != "always":
        attend.limits.refuse("offset", because=gap("an offset is specified only under the causal rule"))


def resolved(probes: Iterable[Probe], base: AttentionCase) -> list[Changes]:
    return [probe(base) if callable(probe) else probe for probe in probes]


def settings_around(base: AttentionCase) -> Iterator[tuple[str, Changes]]:
    """What a feature may need besides itself, each with the feature of the base that it replaces."""
    yield ("causal", {"causal": False}) if base.causal else ("non_causal", {"causal": True})
    yield "equal_lengths", rectangle(base)
    yield "no_offset", full_cache(base)
    for dtype in ("float64", "float16", "bfloat16"):
        if dtype != base.dtype:
            yield base.dtype, {"dtype": dtype}


def first_taken(
    attend: Attend, base: AttentionCase, features: set[str], ways: Iterable[Changes]
) -> tuple[Changes | None, dict[AttentionCase, Reason]]:
    """The first of the ways to ask for `features` that it takes, and its refusals of those before."""
    refused: dict[AttentionCase, Reason] = {}
    for changes in ways:
        case = attend.sized(base.but(**changes))
        if case in refused or not case.features().keys() >= features or attend.limits.conflicts(case):
            continue
        if (reason := refusal(attend, case)) is None:
            return changes, refused
        refused[case] = reason
    return None, refused


def search(
    attend: Attend, base: AttentionCase, name: str
) -> tuple[Changes | None, str | None, Reason | None]:
    """How it takes a feature, which feature of the base must go for that, and why."""
    ways = resolved(WAYS[name], base)
    changes, refused = first_taken(attend, base, {name}, ways)
    reason = nearest(refused.values())
    if changes is not None or (reason and reason.source is Source.ABSENCE):
        return changes, None, reason
    for replaced, setting in settings_around(base):
        changes, also_refused = first_taken(attend, base, {name}, ({**way, **setting} for way in ways))
        if changes is not None:
            return changes, replaced, reason
        reason = reason or nearest(also_refused.values())
    return None, None, reason


def find_domain(attend: Attend, base: AttentionCase, name: str) -> Changes | None:
    changes, replaced, reason = search(attend, base, name)
    if reason and changes is None:
        attend.limits.refuse(name, because=reason)
    elif reason and replaced:
        attend.limits.refuse(name, replaced, because=reason)
    return changes


def find_spelling(attend: Attend, base: AttentionCase, name: str) -> Changes | None:
    conventions, reasons = attend.conventions, []
    if name not in attend.roles:
        return find_domain(attend, base, name)
    taken: list[str] = []
    for spelling in conventions.candidates(name):
        with conventions.supposing(**{name: spelling}):
            changes, _, reason = search(attend, base, name)
            if changes is None:
                reasons += [reason] if reason else []
            elif breaks_under_the_other_rule(attend, base.but(**changes)):
                taken.append(spelling)
            else:
                taken.insert(0, spelling)
                break
    if taken:
        if name == "window" or taken[0] != conventions[name]:  # a rate goes without saying
            conventions[name] = taken[0]
        return find_domain(attend, base, name)
    if reason := nearest(reasons):
        attend.limits.refuse(name, because=reason)
    return None


def breaks_under_the_other_rule(attend: Attend, case: AttentionCase) -> bool:
    """A function that reads an option under one causal rule alone takes any spelling under the other."""
    reason = refusal(attend, attend.sized(case.but(causal=not case.causal)))
    return reason is not None and reason.source is Source.ACCIDENT


def learn_pair(attend: Attend, base: AttentionCase, probes: Probes, first: str, second: str) -> None:
    def ways() -> Iterator[Changes]:
        yield {**probes[first], **probes[second]}
        each = (resolved([probes[name], *WAYS[name]], base) for name in (first, second))
        for one, other in product(*each):
            yield from ({**one, **other}, {**other, **one})

    changes, refused = first_taken(attend, base, {first, second}, ways())
    if changes is None:
        if reason := nearest(refused.values()):
            attend.limits.refuse(first, second, because=reason)
        return
    if refused:
        taken = attend.sized(base.but(**changes)).features().keys()
        for case, reason in refused.items():
            if difference := case.features().keys() - taken:
                attend.limits.refuse(first, second, *difference, because=reason)
