"""Probes a SigLIP loss into a contract: its roles and conventions, its offers and its limits."""

from typing import Any

import torch

from attnspec.core.backward import graph_of
from attnspec.core.contract import Offer
from attnspec.core.options import DTYPES, Options
from attnspec.core.reasons import Source, absent, by_declaration, by_fit
from attnspec.infer.attempt import attempt, learn_refusals, nearest, refusal, restrict_sizes
from attnspec.inside.modules import evaluating_copy
from attnspec.inside.weights import awaits_a_call, is_unset
from attnspec.kinds.siglip import signature
from attnspec.kinds.siglip.cases import SIZES, WIDTHS, SiglipCase
from attnspec.kinds.siglip.promises import calls_itself_sigmoid, promise_of_a_logarithm
from attnspec.kinds.siglip.ranks.loss import RankedLoss
from attnspec.kinds.siglip.ranks.offers import offer_ranks
from attnspec.kinds.siglip.ranks.seats import seated, seats_of
from attnspec.kinds.siglip.reading import ANCHOR, Reader, misfit
from attnspec.kinds.siglip.signature import after_towers, read_roles
from attnspec.kinds.siglip.subject import Loss
from attnspec.kinds.siglip.towers import WithoutTowers, has_towers
from attnspec.search.pace import detect_pace

PAIR_BY_PAIR_WORK = ANCHOR.but(n=33, width=64).work()


def resembles(thing: Any) -> bool:
    """A lazy layer will hold a matrix, which no loss does outside its towers."""
    return has_towers(thing) or (not awaits_a_call(thing) and signature.resembles(thing))


def unprobed(function: Any, options: Options) -> RankedLoss:
    copied = evaluating_copy(WithoutTowers(function) if has_towers(function) else function, options.device)
    return RankedLoss(seated(copied, rank=0, size=1, told=options.each("role")), options)


def probed(function: Any, options: Options) -> Loss:
    loss = unprobed(function, options)
    original = loss.function
    loss.allow_for_tf32()
    seats = seats_of(original, options.each("role"))
    known = read_roles(loss, original, seats)
    for name, role in seats.items():
        if role not in loss.roles:
            loss.roles.assign(role, name, by_declaration("its name"))
    loss.chunk_slot, loss.switch_slot = known.get("chunk_size"), known.get("normalise")
    is_held = options.kind == "siglip" or calls_itself_sigmoid(function)
    anchor = Reader(loss, is_held_to_siglip=is_held).read(known)
    loss.plain = frozenset(anchor.features())
    learn_start(loss, original)
    learn_sizes(loss, anchor)
    learn_features(loss, anchor)
    offer_gradients(loss)
    offer_chunks(loss, anchor)
    offer_switch(loss, anchor)
    offer_ranks(loss)
    detect_arithmetic(loss, anchor)
    # Pinned last, so that a broken promise distorts nothing else that is detected.
    if promise := promise_of_a_logarithm(loss.slots["temperature"], original):
        loss.conventions.pin("temperature", "log", promise)
    loss.unexercised += [name for name in after_towers(original) if name not in loss.roles.values()]
    loss.notes.append(
        f"The temperature is `{loss.roles['temperature']}` and the bias is `{loss.roles['bias']}`."
    )
    return loss


def detect_arithmetic(loss: Loss, anchor: SiglipCase) -> None:
    if loss.limits.allow("float64"):
        # Long rows make the allowance for a guarded length negligible.
        fine = [anchor.but(dtype="float64", lengths="long", seed=seed, t=3.0 + seed / 7) for seed in range(4)]
        passes = ["", "all"] if loss.limits.allow("backward", "float64") else [""]

        def wrong_passes() -> int:
            return sum(any(misfit(loss, case.but(grad=grad)) for case in fine) for grad in passes)

        loss.conventions.detect("float64_arithmetic", wrong_passes)
    if loss.may_use_tf32():
        loss.conventions.detect("float32_products", lambda: bool(misfit(loss, anchor.but(dtype="float32"))))


def learn_start(loss: Loss, original: Any) -> None:
    if not all(slot.owned for slot in loss.slots.values()):
        loss.limits.refuse("own_scalars", because=absent("its caller owns the temperature or the bias"))
        return
    held = {role: slot.value_in(original) for role, slot in loss.slots.items()}
    if any(value is None or (isinstance(value, torch.Tensor) and is_unset(value)) for value in held.values()):
        loss.limits.refuse(
            "own_scalars", because=by_fit("it holds a temperature or a bias that looks uninitialised")
        )
        return
    with torch.no_grad():
        loss.start = {role: float(value) for role, value in held.items()}


def graph_size(loss: Loss, case: SiglipCase) -> int:
    """The operations that autograd records: a measure of cost that is the same on every machine."""
    return attempt(lambda: len(graph_of(loss(loss.batch(case), loss.learnable).raw)), case).otherwise(0)


def learn_sizes(loss: Loss, anchor: SiglipCase) -> None:
    detect_pace(loss, [anchor.but(width=1), anchor.but(n=1, width=1)])
    if graph_size(loss, anchor.but(n=32)) > 2 * 32**2:
        loss.limits.most_work = PAIR_BY_PAIR_WORK
        loss.notes.append("It works pair by pair, so only small batches were tried.")
    for name, ladder in {"n": SIZES, "width": WIDTHS}.items():
        sizes = [size for size in ladder if anchor.but(**{name: size}).work() <= loss.limits.most_work]
        outcomes = {size: refusal(loss, anchor.but(**{name: size})) for size in sizes}
        restrict_sizes(loss, name, outcomes | {getattr(anchor, name): None})


def learn_features(loss: Loss, anchor: SiglipCase) -> None:
    if loss.conventions["normalisation"] == "caller":
        loss.limits.refuse("normalises", because=absent("it leaves that to its caller"))
    if loss.conventions["framework"] == "numpy" or hasattr(loss.function, "conversions"):
        loss.limits.refuse("backward", because=absent("its framework has no gradients"))
    probes: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in DTYPES}
    probes |= {"backward": {"grad": "all"}, "float32_scalars": {"float32_scalars": True}}
    for together in (1, 2):
        learn_refusals(loss, anchor, probes, together)


def offer_gradients(loss: Loss) -> None:
    """A loss is there to be differentiated, if its framework can."""
    limit = loss.limit_on("backward")
    is_offered = not (limit and limit.because.source is Source.ABSENCE)
    if is_offered:
        loss.offers.append(Offer("its backward pass", "backward", "siglip.tower_gradients", certain=True))
    for role, slot in loss.slots.items():
        if not slot.learnable:
            loss.limits.refuse(f"{role}_backward", because=absent(f"`{slot.name}` is not learnable"))
        elif is_offered:
            loss.offers.append(Offer(slot.name, f"{role}_backward", f"siglip.{role}_gradient", certain=True))


def refuse_if_none_is_taken(loss: Loss, feature: str, variants: list[SiglipCase]) -> None:
    reasons = [refusal(loss, case) for case in variants]
    if all(reasons) and (reason := nearest(filter(None, reasons))):
        loss.limits.refuse(feature, because=reason)


def offer_chunks(loss: Loss, anchor: SiglipCase) -> None:
    if loss.chunk_slot is None:
        loss.limits.refuse("chunk_size", because=absent("it has no such option"))
        return
    forms = frozenset({"uneven_chunks"})
    loss.offers.append(Offer(loss.chunk_slot.name, "chunk_size", "siglip.chunk_size", forms, certain=True))
    refuse_if_none_is_taken(loss, "chunk_size", [anchor.but(chunk=size) for size in (2, anchor.n)])
    if loss.limits.allow("chunk_size"):
        refuse_if_none_is_taken(loss, "uneven_chunks", [anchor.but(chunk=size) for size in (3, anchor.n + 1)])


def offer_switch(loss: Loss, anchor: SiglipCase) -> None:
    """A switch that changes the loss of unit rows means something else, such as dividing by n."""

    def changes_the_loss() -> bool:
        batch = loss.batch(unit := anchor.but(lengths="unit"))
        same = loss.again(batch, batch)
        return not all(same.admits(loss.compared(unit.but(normalise=on))["loss"][0]) for on in (False, True))

    slot = loss.switch_slot
    if slot and not loss.roles.is_the_users(slot.name) and attempt(changes_the_loss, anchor).value:
        del loss.roles["normalise"]
        loss.switch_slot = None
    if loss.switch_slot is None:
        loss.limits.refuse("normalise_switch", because=absent("it has no such option"))
        return
    name = loss.switch_slot.name
    loss.offers.append(Offer(name, "normalise_switch", "siglip.normalise_switch", certain=True))
    other_way = anchor.but(normalise=not loss.switch_slot.value_in(loss.function))
    refuse_if_none_is_taken(loss, "normalise_switch", [other_way])
