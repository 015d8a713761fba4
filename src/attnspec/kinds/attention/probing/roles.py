"""Gives a parameter whose name says nothing the role that it is nearest to, by trying it in each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from attnspec.core.reasons import Source, by_fit
from attnspec.infer.attempt import attempt, refusal
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.options import Changes
from attnspec.kinds.attention.probing.anchor import causal_readings, levelled
from attnspec.kinds.attention.subject import Attend

# Among this many keys, an edge that is off by one is far nearer to its rule than to no rule.
KEYS = 64
# The share of its effect by which a parameter may miss a role. An edge that is off by one misses by 0.3
# at most, and attention within blocks misses a window by 0.6.
NEAR = 0.4


@dataclass(frozen=True)
class Audition:
    """It must be near the role on all the cases of one list."""

    lists: list[list[Changes]]
    conventions: tuple[str, ...] = ()  # under which it may be read
    near: float = NEAR


def scored(**changes: Any) -> Changes:
    return {"scores": "normal", **changes}


WINDOW = ("window", "window_edge", "window_reach")
SWITCHES = {"causal": Audition([[{"causal": True}]])}
NUMBERS = {
    # A temperature or a multiplier is near a scale at one value, but not at two.
    "scale": Audition([[scored(scale=0.1), scored(scale=1.5)]], near=NEAR / 4),
    "softcap": Audition([[scored(softcap=0.7)]], near=0),  # a hard clamp is near a cap, and no slip
    "window": Audition([[{"window": (12, 12)}], [{"window": (12, 0), "causal": True}]], WINDOW),
}
TENSORS = {
    "mask": Audition([[{"mask": "random", "mask_axes": a}] for a in ("BHLS", "LS", "BLS", "BS")], ("mask",)),
    "padding": Audition([[{"padding": "random"}]], ("padding",)),
    "bias": Audition([[{"bias": "normal"}]]),
    "key_lengths": Audition([[{"lengths": "keys"}]]),
    "sinks": Audition([[{"sinks": "normal", "keys": 4}]]),  # which take little from many keys
}


def guess_roles(attend: Attend, anchor: AttentionCase) -> None:
    signature, roles = attend.signature, attend.roles
    unknown = [name for name in signature.unbound if not roles.is_the_users(name)]
    if not unknown:
        return
    plain = levelled(attend, anchor)
    if plain.keys < KEYS and refusal(attend, longer := attend.sized(plain.but(keys=KEYS))) is None:
        plain = longer
    for name in unknown:
        auditions = {
            r: one for r, one in auditions_for(name, signature.defaults[name]).items() if r not in roles
        }
        misses = {role: miss_as(attend, name, role, audition, plain) for role, audition in auditions.items()}
        best, *others = sorted(misses, key=misses.__getitem__) or [""]
        if not best or misses[best] > auditions[best].near:
            continue
        if misses[best] == 0 or all(misses[other] > 2 * misses[best] for other in others):
            how = "behaves as" if misses[best] == 0 else "comes nearest to"
            roles.assign(best, name, by_fit(f"it {how} {best}"))
            attend.notes.append(
                f"The parameter {name} {how} {best}, and was held to that. "
                f"--set role.{name}=default leaves it alone."
            )


def has_unknown_flag(attend: Attend, anchor: AttentionCase) -> bool:
    """Whether a switch with no role changes what queries see. Neither value may meet an undefined name."""
    inputs, defaults, found = anchor.inputs(), attend.signature.defaults, False

    def has_an_effect(name: str) -> bool:
        flipped = attend.run(inputs, attend.arguments(inputs) | {name: not defaults[name]}).output
        return not attend.expect(inputs).output.around(attend(inputs).output).admits(flipped)

    for name in attend.signature.unbound:
        if isinstance(defaults[name], bool) and not attend.roles.is_the_users(name):
            outcome = attempt(partial(has_an_effect, name), anchor)
            if (reason := outcome.refusal) and reason.source is Source.FAULT:
                # The case alone does not flip the switch, so it would not show the fault.
                attend.limits.refuse(f"{name}={not defaults[name]}", because=replace(reason, case=None))
                found = True
            found |= outcome.otherwise(False)
    return found


def auditions_for(name: str, default: Any) -> dict[str, Audition]:
    if name in names("module") or not isinstance(default, int | float | tuple | None):
        return {}
    if isinstance(default, bool):
        return SWITCHES
    # A kernel would write past the end of a tensor that we gave it for a buffer.
    is_a_buffer = any(word.startswith(names("buffer_word")) for word in words_of(name))
    if default is None and not is_a_buffer:
        return NUMBERS | TENSORS | SWITCHES
    return NUMBERS if default in (None, 0, -1, (-1, -1)) else {}


def miss_as(attend: Attend, name: str, role: str, audition: Audition, plain: AttentionCase) -> float:
    """The least miss under any reading."""
    least = math.inf
    attend.roles[role] = name
    try:
        for changes, reading in product(audition.lists, readings(attend, audition.conventions)):
            with attend.conventions.supposing(**reading):
                cases = (attend.sized(plain.but(**change)) for change in changes)
                least = min(least, worst_miss(attend, role, cases, give_up=least))
            if least == 0:
                break
    finally:
        del attend.roles[role]
    return least


def readings(attend: Attend, conventions: tuple[str, ...]) -> Iterator[dict[str, str]]:
    for values in product(*map(attend.conventions.candidates, conventions)):
        reading = dict(zip(conventions, values, strict=True))
        # A pair has no edge or reach to vary.
        if reading.get("window") != "pair" or all(attend.conventions[n] == reading[n] for n in WINDOW[1:]):
            yield reading


def worst_miss(attend: Attend, role: str, cases: Iterator[AttentionCase], give_up: float) -> float:
    worst = 0.0
    for case in cases:
        outcome = attempt(partial(miss, attend, role, case), case)
        if (worst := max(worst, outcome.otherwise(math.inf))) >= give_up:
            break
    return worst


def miss(attend: Attend, role: str, case: AttentionCase) -> float:
    """Its distance from the role, both on and off, as a share of the effect of passing the parameter."""
    name, inputs = attend.roles[role], case.inputs()
    bare = inputs.but(**{role: False if role == "causal" else None})
    if name not in (arguments := attend.arguments(inputs)):
        return math.inf
    on, off = attend.run(inputs, arguments).output, attend(bare).output
    if on.equal(off):
        return math.inf
    misses = []
    for reading, causal in causal_readings(attend, case):
        with attend.conventions.supposing(**reading):
            with_it = attend.expect(inputs.but(causal=causal)).output
            without = attend.expect(bare.but(causal=causal and role != "causal")).output
        matters = (with_it.value - without.value).abs() > with_it.bound + without.bound
        if matters.any() and with_it.admits(on) and without.admits(off):
            return 0.0
        error = (on - with_it.value).abs() + (off - without.value).abs()
        shares = (error / (on - off).abs())[matters].nan_to_num(math.inf)
        # Zero stands for a fit in every element.
        misses += [max(float(shares.median()), math.ulp(1))] if shares.numel() else []
    return min(misses, default=math.inf)
