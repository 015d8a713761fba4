"""Finds whether a model has a KV cache, how that starts, and the ways in which it can be fed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.contract import Offer
from attnspec.core.reasons import Reason, Source, absent, gap
from attnspec.infer.attempt import attempt, nearest, refusal
from attnspec.infer.declarations import declarations, fields_of, named_as
from attnspec.infer.vocabulary import names
from attnspec.inside.copies import copy_of
from attnspec.inside.opening import Opening, by_classes, by_containers, by_methods, is_about_a_cache
from attnspec.kinds.decoder.cache import decode_in_parts, open_cache
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.lengths import longest_taken, own_lengths
from attnspec.kinds.decoder.masks import settle
from attnspec.kinds.decoder.nearness import distance, free_parameters
from attnspec.kinds.decoder.signature import holds_tensors
from attnspec.kinds.decoder.subject import Decode

CACHE_ROLES = ("cache", "use_cache", "start")
HOW_TO_START = "a method new_cache() that returns an empty one, for a parameter named cache, would settle it"


@dataclass(frozen=True)
class Start:
    """What came of one way to start the cache."""

    opening: Opening
    positions: str  # the convention that was tried with it
    remembers: bool  # a step reads the tokens before it, rightly or not
    writes: bool  # the first call left something in a cache, and no parameter is a mystery
    refusal: Reason | None


def signs_of_a_cache(model: Decode) -> Iterator[str]:
    module = model.module
    yield from (model.roles[role] for role in CACHE_ROLES if role in model.roles)
    yield from filter(is_about_a_cache, free_parameters(model))
    # A library's base class may hold methods for the caches of its other models.
    own = [kind for kind in type(module).__mro__ if kind.__module__ == type(module).__module__]
    methods = [name for kind in own for name, value in vars(kind).items() if callable(value)]
    methods += [opening.name for opening in by_methods(module)]
    yield from (f"the cache of {name}()" for name in methods if is_about_a_cache(name))
    for path, part in module.named_modules():
        held = [*vars(part), *dict(part.named_children()), *dict(part.named_buffers(recurse=False))]
        yield from (
            f"the cache in {path}.{name}".replace(" .", " ") for name in held if name in names("kept_cache")
        )
        if path and named_as(part, "cache") and is_about_a_cache(type(part).__name__):
            yield f"the cache in {path}"


def openings(model: Decode) -> Iterator[Opening]:
    """Those that the model offers come first."""
    yield from by_methods(model.module)
    if model.roles.keys() & {*CACHE_ROLES, "positions"}:
        yield Opening()
    if "cache" in model.roles:
        yield from by_classes(model.module)
        yield from by_containers(model.module)


def first_call(model: Decode, case: DecoderCase) -> tuple[nn.Module, list[object]]:
    """The copy that took one token, with the cache that it was given and the one that it returned."""
    module, token = copy_of(model.copy_in(case.dtype)), model.inputs(case)[:, :1]
    if model.writes_at_positions():
        token = token.but(positions=token.places())
    cache = open_cache(model, module, case.batch)
    return module, [cache, model.call(case, token, module, cache=cache, use_cache=True).cache()]


def state_of(module: nn.Module) -> list[Tensor]:
    return tensors_in([vars(part) for part in module.modules()])


def writes(model: Decode, case: DecoderCase) -> bool:
    """Whether a call leaves its token in a cache. One inside the model counts only if we asked for it."""
    if free_parameters(model) and not model.is_like_transformers():  # one of them may make it read
        return False
    module, caches = first_call(model, case)
    if "cache" in model.roles:
        return any(map(holds_tensors, caches))
    is_asked = "use_cache" in model.roles or is_about_a_cache(model.opening.name)
    if not is_asked or model.roles.keys().isdisjoint(["use_cache", "start", "positions"]):
        return False
    others = (first_call(model, case.but(seed=case.seed + n))[0] for n in (1, 2))  # two tokens may be equal
    pairs = (pair for other in others for pair in zip(state_of(module), state_of(other), strict=False))
    return any(not ours.nan_to_num().equal(theirs.nan_to_num()) for ours, theirs in pairs)


def starts(model: Decode, case: DecoderCase) -> Iterator[Start]:
    inputs, edges = model.inputs(case), list(range(case.length + 1))
    others = model.rewritten(case, inputs, inputs.places() < case.length - 1)

    def remembers() -> bool:
        first, second = (decode_in_parts(model, case, x, edges)[0][:, -1] for x in (inputs, others))
        return not first.equal(second)

    conventions = model.conventions
    shapes = (
        conventions.candidates("positions") if model.writes_at_positions() else [conventions["positions"]]
    )
    for opening in openings(model):
        for shape in shapes:
            model.opening = opening
            with conventions.supposing(positions=shape):
                stepped = attempt(remembers, case)
                written = bool(stepped.value or attempt(lambda: writes(model, case), case).value)
            yield Start(opening, shape, bool(stepped.value), written, stepped.refusal)


def best_start(model: Decode, case: DecoderCase) -> Start | None:
    """The first that remembers. Next is one that writes and never reads, which is for the law to report."""
    tried = []
    for start in starts(model, case):
        if start.remembers:
            return start
        tried.append(start)
    tried = [start for start in tried if start.writes] or [start for start in tried if start.refusal]
    reason = nearest(start.refusal for start in tried if start.refusal)
    return min(tried, key=lambda start: (bool(start.refusal), start.refusal is not reason), default=None)


def find_cache(model: Decode, case: DecoderCase) -> None:
    steps = case.but(split="steps", length=3, batch=1)
    start = best_start(model, steps) if model.limits.allow("cache") else None
    works = start is not None and start.refusal is None
    signs = list(dict.fromkeys(signs_of_a_cache(model))) or ["its cache"] * works
    if not signs:
        model.limits.refuse("cache", because=absent("it shows no sign of a cache"))
        return
    certain = start is not None and start.writes  # handing that back is the one way on
    parameters = [sign for sign in signs if sign in model.parameters]
    model.offers += [
        Offer(name, "cache", "decoder.cache", certain=certain) for name in parameters or signs[:1]
    ]
    if start is None:
        model.limits.refuse("cache", because=gap(f"no call was found that reads it; {HOW_TO_START}"))
        return
    model.opening = start.opening
    if model.writes_at_positions():
        model.conventions["positions"] = start.positions
    if reason := start.refusal:
        # Its own refusal may only mean that the cache should have started in another way.
        if reason.source is not Source.FAULT and not (certain and reason.source is Source.ACCIDENT):
            reason = replace(reason, source=Source.GAP, text=f"{HOW_TO_START}; as tried, it {reason.text}")
        model.limits.refuse("cache", because=reason)
        return
    is_inside = "cache" not in model.roles and start.opening.way == "literal"
    model.notes.append(f"its cache {'is kept inside' if is_inside else start.opening}")
    find_ways_to_feed(model, case)


def find_ways_to_feed(model: Decode, case: DecoderCase) -> None:
    """Single steps of one sequence work. Each other way is a feature, so that its refusal costs no other."""

    def offer(name: str, feature: str, reason: Reason | None, *, certain: bool = False) -> None:
        model.offers.append(Offer(name, feature, "decoder.cache", certain=certain))
        if reason:
            model.limits.refuse(feature, because=reason)

    if model.writes_at_positions():  # a wrong shape may broadcast over a single step
        model.conventions.detect("positions", lambda: misfit(model, case.but(split="last")))
    single, steps = case.but(batch=1), case.but(split="steps", length=3)
    offer("a prompt through its cache", "prefill", refusal(model, single.but(split="last")))
    offer("a later chunk of several tokens", "chunks", refusal(model, single.but(split="rest")))
    grows = "cache" in model.roles and model.opening.way == "literal"  # so no size was fixed beforehand
    if model.limits.allow("batches"):
        offer("a batch through its cache", "cached_batches", refusal(model, steps), certain=grows)
    if model.limits.allow("padding"):
        side = "left" if model.limits.allow("left_padding") else "none"
        padded = (case if model.limits.allow("cached_batches") else single).but(split="steps", padding=side)
        # A mask of one new token would broadcast, so the whole mask comes first.
        reason = settle(model, padded, "cached_mask")
        certain = grows and model.is_like_transformers()
        offer("a padding mask beside its cache", "cached_padding", reason, certain=certain)
    find_capacity(model, single.but(split="last" if model.limits.allow("prefill") else "steps"))


def misfit(model: Decode, case: DecoderCase) -> float:
    """0 if the last step is right, so that the first convention wins among those that are."""
    inputs = model.inputs(case)

    def last_step() -> Tensor:
        return decode_in_parts(model, case, inputs, case.splits()[0])[0][:, -1]

    moved = distance(last_step, lambda: model.logits(case, inputs)[:, -1])
    return 0.0 if moved < math.inf and moved <= float(model.noise(case, inputs)) else moved


def find_capacity(model: Decode, case: DecoderCase) -> None:
    """A cache may be allocated for fewer tokens than the model takes. Any other accident is for the law."""

    def refuses(length: int) -> Reason | None:
        return attempt(lambda: model.exercise(case.but(length=length)), case.but(length=length)).refusal

    longest = model.lengths[-1]
    if not model.limits.allow("prefill") or not (reason := refuses(longest)):
        return
    capacity = longest_taken(2, longest, refuses)
    module, caches = attempt(lambda: first_call(model, case), case).otherwise((model.module, []))
    held = [tensor for cache in caches for tensor in tensors_in([cache, fields_of(cache)])]
    sizes = own_lengths(module) | {size for tensor in held for size in tensor.shape}
    windows = {window.value for window in declarations(model.module, names("window"))}
    if reason.source is Source.REFUSAL or capacity in sizes - windows:
        model.capacity = capacity
        model.notes.append(f"its cache holds {capacity} tokens")
