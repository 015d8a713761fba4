"""Finds whether a module has a KV cache, how its parent would feed it, and what it refuses."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

from attnspec.core.autodiff import tensors_in
from attnspec.core.contract import Offer
from attnspec.core.reasons import Reason, Source, absent, gap
from attnspec.diagnose.boundary import Boundary
from attnspec.infer.attempt import attempt, nearest
from attnspec.infer.declarations import fields_of
from attnspec.infer.vocabulary import names, words_of
from attnspec.inside.opening import Opening, by_classes, by_containers, by_methods, is_about_a_cache
from attnspec.kinds.decoder.lengths import longest_taken, own_lengths
from attnspec.kinds.decoder.signature import holds_tensors
from attnspec.kinds.mha.cache import Feeder, switches
from attnspec.kinds.mha.calls import Feeding
from attnspec.kinds.mha.cases import LENGTHS, MhaCase
from attnspec.kinds.mha.masks import unknown_parameters
from attnspec.kinds.mha.subject import MultiHead

CACHE_ROLES = ("cache", "use_cache", "start")
LENGTH = 5  # of the probes
STEPS, PREFILL, CHUNK = [0, 1, 2, 3, 4, 5], [0, 3, 4, 5], [0, 2, 5]


def methods(subject: MultiHead) -> list[Opening]:
    found = (opening for part in subject.module.modules() for opening in by_methods(part))
    return list({opening.name: opening for opening in found}.values())


def signs_of_a_cache(subject: MultiHead) -> list[str]:
    parameters = [subject.roles[role] for role in CACHE_ROLES if role in subject.roles]
    named = (opening.name for opening in methods(subject) if is_about_a_cache(opening.name))
    return parameters or [f"the cache of {name}()" for name in named][:1]


def openings(subject: MultiHead) -> Iterator[Opening]:
    """Those that the module offers come first."""
    yield from methods(subject)
    yield Opening()
    if "cache" in subject.roles:
        yield from by_classes(subject.module)
        yield from by_containers(subject.module)
        yield from (Opening(empty=pair) for pair in ((None, None), [None, None]))
        yield Opening("stand_in")


def rules(subject: MultiHead) -> list[Any]:
    limits = subject.limits
    takes_a_mask = limits.allow("mask") or limits.allow("sample_mask")
    masks = ["rows", "wide", "square"] * takes_a_mask
    if not limits.allow("causal"):
        return masks or ["nothing"] * bool(subject.formula)
    if masks and (subject.caller.like_transformers or subject.caller.spelling.causal_is_hint):
        return masks
    return ["own", *masks, *["first"] * (subject.conventions["causality"] == "optional")]


def feedings(subject: MultiHead) -> Iterator[Feeding]:
    """The usual ones come first. A parameter of unknown role may be the count of earlier tokens."""
    caller, spelling = subject.caller, subject.caller.spelling
    counts = [n for n in unknown_parameters(subject) if set(words_of(n)[-1:]) & set(names("count_word"))]
    counts = [name for name in counts if name not in names("cache_positions")]
    starts = [caller.roles["start"]] if "start" in caller.roles else [None, *counts]
    tables = [False, True] if spelling.table else [False]
    # Positions that say where to write may be refused until there is a cache.
    axes: list[str | None] = list(dict.fromkeys([spelling.positions or "L", "L", "BL"]))
    axes = axes if "positions" in caller.roles else [None]
    for start, positions, table, rule in product(starts, axes, tables, rules(subject)):
        yield from (Feeding(opening, rule, table, start, positions) for opening in openings(subject))


def writes(feeder: Feeder) -> bool:
    """Whether a call leaves its tokens in a cache that the caller holds. A bare tensor may be the weights."""
    _, cache = next(feeder.steps(feeder.scene(), STEPS))
    return "cache" in feeder.subject.roles and not isinstance(cache, Tensor) and holds_tensors(cache)


def best_feeding(subject: MultiHead, case: MhaCase) -> Feeding | Reason:
    """The one that is most often right. Next is one that reads, or only writes, for the law to report."""
    ranked: list[tuple[tuple[bool, ...], Feeding]] = []
    refusals = []
    for feeding in feedings(subject):
        if ranked and max(rank for rank, _ in ranked)[0] and feeding.opening != best(ranked).opening:
            continue  # the way to start is settled
        feeder = Feeder(subject, feeding, case)
        remembers = attempt(partial(feeder.remembers, STEPS), case)
        # Steps that all write to one slot still read the rest of a prompt.
        if remembers.value or (
            remembers.value is False and attempt(partial(feeder.remembers, PREFILL), case).value
        ):
            right = tuple(is_right(feeder, edges) for edges in (STEPS, PREFILL, CHUNK))
            if all(right):
                return feeding
            ranked.append(((*right, True), feeding))
        elif remembers.refusal:
            refusals.append(remembers.refusal)
        elif remembers.value is False and attempt(partial(writes, feeder), case).value:
            ranked.append(((False,) * 4, feeding))
    if not ranked:
        tried = f"; as tried, it {reason}" if (reason := nearest(refusals)) else ""
        return gap(f"no call was found that reads its cache{tried}")
    doubt = doubt_about_our_call(subject, case)
    return doubt if doubt and not is_right(Feeder(subject, best(ranked), case), STEPS) else best(ranked)


def doubt_about_our_call(subject: MultiHead, case: MhaCase) -> Reason | None:
    """Why wrong steps would prove nothing."""
    if any(isinstance(value, Tensor) for value in subject.kept_values):
        return gap("its example holds tensors that the audit cannot cut into parts")
    if subject.caller.needs_sources and not case.context:  # each part was passed as its own second sequence
        return gap("its cache may be that of a second sequence, which is not exercised")
    return None


def best(ranked: list[tuple[tuple[bool, ...], Feeding]]) -> Feeding:
    return max(ranked, key=lambda pair: pair[0])[1]


def is_right(feeder: Feeder, edges: list[int]) -> bool:
    return bool(attempt(lambda: not feeder.wrong_tokens(edges).any(), feeder.case).value)


def out_of_reach(subject: MultiHead, case: MhaCase) -> Reason | None:
    if subject.crosses(subject.scene(case)):
        return gap("a cache of a second sequence is not exercised")
    if subject.caller.spelling.shape.rank > 1 or subject.is_pooled or subject.adapt(case) != case:
        return gap("its tokens cannot be fed in parts")
    if not rules(subject):
        return gap("it takes no causal rule, so no full pass says what its cache should give")
    return None


def find_cache(subject: MultiHead, anchor: MhaCase) -> None:
    limits, case = subject.limits, anchor.but(batch=1, length=LENGTH)
    if not (signs := signs_of_a_cache(subject)):
        limits.refuse("cache", because=absent("it shows no sign of a cache"))
        return
    subject.offers += [Offer(name, "cache", "mha.cache") for name in signs]
    if not limits.allow("cache"):
        return
    found = out_of_reach(subject, case) or best_feeding(subject, case)
    if isinstance(found, Reason):
        limits.refuse("cache", because=found)
        return
    subject.caller.spelling.feeding = found
    passed = [name for name in (*switches(subject), found.start) if name and name not in signs]
    passed += [name for name in subject.caller.defaults if name in names("cache_positions")]
    subject.offers += [Offer(name, "cache", "mha.cache") for name in passed]
    is_inside = "cache" not in subject.roles and found.opening.way == "literal"
    how = ", and each part is made causal by a mask" * found.by_mask
    subject.notes.append(f"its cache {'is kept inside' if is_inside else found.opening}{how}")
    if limits.allow("context"):
        subject.notes.append("a cache of its second sequence was not exercised")
    find_ways_to_feed(subject, case)


def refusal(subject: MultiHead, case: MhaCase, edges: list[int]) -> Reason | None:
    feeder = Feeder.of(subject, case)
    return attempt(lambda: feeder.outputs(feeder.scene(), edges), case).refusal


def find_ways_to_feed(subject: MultiHead, case: MhaCase) -> None:
    """Single steps of one sequence work. Each other way is a feature, so that its refusal costs no other."""
    limits = subject.limits

    def offer(name: str, feature: str, probe: MhaCase, edges: list[int]) -> None:
        subject.offers.append(Offer(name, feature, "mha.cache"))
        if limits.allow(feature) and (reason := refusal(subject, probe, edges)):
            limits.refuse(feature, because=reason)

    offer("a prompt through its cache", "prefill", case, PREFILL)
    offer("a later chunk of several tokens", "chunks", case, CHUNK)
    if (batch := subject.adapt(case.but(batch=2))).batch > 1:
        offer("a batch through its cache", "cached_batches", batch, STEPS)
    padded = subject.adapt((batch if limits.allow("cached_batches") else case).but(padding="scattered"))
    feeding = Feeder.of(subject, case).feeding
    shares_the_mask = subject.caller.padding_role == "mask" and not limits.allow("sample_mask")
    if subject.takes(padded) and not (feeding.by_mask and shares_the_mask):
        offer("a padding mask beside its cache", "cached_padding", padded, STEPS)
    else:
        limits.refuse("cached_padding", because=absent("it takes no padding beside the causal rule"))
    if limits.allow("prefill"):
        find_capacity(subject, case)


def find_capacity(subject: MultiHead, case: MhaCase) -> None:
    """A cache may be allocated for fewer tokens than the module takes. Any other accident is for the law."""

    def refuses(length: int) -> Reason | None:
        return refusal(subject, case.but(length=length), [0, length - 1, length])

    longest = subject.limits.sizes.get("length", LENGTHS)[-1]
    with subject.probing_limits():
        if not (reason := refuses(longest)):
            return
        capacity = longest_taken(LENGTH, longest, refuses)
    feeder = Feeder.of(subject, case)
    module, cache = feeder.opened()
    held = tensors_in([cache, fields_of(cache), [vars(part) for part in module.modules()]])
    sizes = own_lengths(module) | {size for tensor in held for size in tensor.shape}
    # A cache that drops old keys needs a narrower mask than ours.
    is_ours = feeder.feeding.by_mask and capacity in (subject.window_size, (subject.window_size or 0) + 1)
    if reason.source is Source.REFUSAL or is_ours or capacity in sizes - {subject.window_size}:
        subject.caller.spelling.capacity = capacity
        subject.notes.append(f"its cache was judged up to {capacity} tokens, beyond which it {reason}")


def wrong_cache(subject: MultiHead, case: MhaCase, _: Boundary) -> str | None:
    """The first stage of decoding that goes wrong."""
    feeder = Feeder.of(subject, case.but(length=LENGTH, padding=None))
    edges = PREFILL if subject.limits.allow("prefill") else STEPS
    if not feeder.remembers(edges):
        return "A step does not read the earlier tokens from the cache."
    wrong = feeder.wrong_tokens(edges)
    if wrong[: edges[1]].any():
        return "The first call with a cache already differs from a call without one."
    if wrong[edges[1]]:
        return "The first call is right, and the first step that reads the cache is wrong."
    if wrong.any():
        return "The first step is right and the next is wrong, so a step leaves the cache or its count wrong."
    if subject.limits.allow("chunks") and feeder.wrong_tokens(CHUNK).any():
        return "Single steps are right, and a later chunk of several tokens is wrong."
    return None
