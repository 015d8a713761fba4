"""Binds a SigLIP loss: finds where its scalars go and what they mean, then what it does not take."""

import contextlib
import math
from itertools import product
from typing import Any

import torch

from attnspec.core.backward import graph_of
from attnspec.core.errors import AuditError, Discard, Rejected, Violation
from attnspec.core.options import DTYPES, Options
from attnspec.core.reasons import absent, by_fit
from attnspec.core.trial import trial
from attnspec.infer.attempt import learn_refusals, refusal, restrict_sizes, takes_no_call
from attnspec.inside.modules import evaluating_copy
from attnspec.inside.weights import awaits_a_call, is_unset
from attnspec.kinds.siglip import signature
from attnspec.kinds.siglip.cases import SCALARS, SIZES, WIDTHS, SiglipCase
from attnspec.kinds.siglip.ranks.loss import RankedLoss
from attnspec.kinds.siglip.ranks.seats import seated, takes_a_seat
from attnspec.kinds.siglip.signature import Slot, placements
from attnspec.kinds.siglip.subject import Loss
from attnspec.kinds.siglip.towers import WithoutTowers, has_towers
from attnspec.search.pace import detect_pace

ANCHOR = SiglipCase(n=8, width=16, rows="matched", t=3.0, bias=-1.0)
PAIR_BY_PAIR_WORK = ANCHOR.but(n=33, width=64).work()


def resembles(thing: Any) -> bool:
    """A lazy layer will hold a matrix, which no loss does outside its towers."""
    return has_towers(thing) or (not awaits_a_call(thing) and signature.resembles(thing))


def unprobed(function: Any, options: Options) -> Loss:
    copied = evaluating_copy(WithoutTowers(function) if has_towers(function) else function, options.device)
    return RankedLoss(seated(copied, rank=0, size=1), options)


def probed(function: Any, options: Options) -> Loss:
    loss = unprobed(function, options)
    original = loss.function
    loss.allow_for_tf32()
    candidates = [slots for slots in placements(original) if not takes_a_seat(slots.values())]
    anchor, candidates = find_anchor(loss, original, candidates)
    detect_reading(loss, original, candidates, anchor)
    learn_start(loss, original)
    learn_limits(loss, anchor)
    loss.plain = frozenset(anchor.features())
    if loss.limits.allow("float64"):
        # Long rows make the allowance for a guarded length negligible.
        fine = [anchor.but(dtype="float64", lengths="long", seed=seed, t=3.0 + seed / 7) for seed in range(4)]
        backward = "all" if loss.limits.allow("backward", "float64") else ""
        loss.conventions.detect(
            "float64_arithmetic", lambda: any(misfit(loss, case.but(grad=backward)) for case in fine)
        )
    if loss.may_use_tf32():
        loss.conventions.detect("float32_products", lambda: bool(misfit(loss, anchor.but(dtype="float32"))))
    names = {role: slot.name for role, slot in loss.slots.items()}
    loss.notes.append(f"The temperature is `{names['temperature']}` and the bias is `{names['bias']}`.")
    return loss


def suppose(loss: Loss, original: Any, slots: dict[str, Slot]) -> None:
    """Start from a fresh copy, because a wrong guess overwrites scalars that mean something else."""
    loss.function, loss.slots = evaluating_copy(original, loss.options.device), slots


def find_anchor(
    loss: Loss, original: Any, candidates: list[dict[str, Slot]]
) -> tuple[SiglipCase, list[dict[str, Slot]]]:
    """A case that the subject takes, and the placements under which it does."""
    reasons = []
    for dtype, n in product(filter(loss.limits.allow, DTYPES), (ANCHOR.n, 64, 2)):
        anchor, taken = ANCHOR.but(dtype=dtype, n=n), []
        for slots in candidates:
            suppose(loss, original, slots)
            if reason := refusal(loss, anchor.but(lengths="unit")):
                reasons.append(reason)
            else:
                taken.append(slots)
        if taken:
            return anchor, taken
    advice = "It must accept two tensors of shape (n, D); wrap it in a function (x, y, temperature, bias)."
    raise takes_no_call(loss, reasons, advice)


def detect_reading(loss: Loss, original: Any, candidates: list[dict[str, Slot]], anchor: SiglipCase) -> None:
    """Keep the placement and the conventions under which the subject is nearest to the formula."""
    # One pair with no bias comes first: a wrong divisor, label or bias cannot then distort the reading.
    probes = [anchor.but(n=1, bias=0.0, rows="opposite"), anchor, anchor.but(t=0.5, bias=2.5)]
    conventions = loss.conventions

    def adopt(reading: tuple[dict[str, Slot], str, str, int]) -> None:
        slots, conventions["temperature"], conventions["normalisation"], loss.position = reading
        suppose(loss, original, slots)

    def misfits(reading: tuple[dict[str, Slot], str, str, int]) -> list[float]:
        adopt(reading)
        first, *others = (misfit(loss, case) for case in probes)
        if conventions["normalisation"] == "caller" and ignores_a_length(loss, anchor):
            first = math.inf
        # Unit rows suit every loss, so only the first probe may choose them.
        return [first, conventions["normalisation"] == "caller", *others]

    positions = range(scalars_returned(loss, original, candidates[0], anchor))
    readings = product(candidates, *map(conventions.candidates, ("temperature", "normalisation")), positions)
    adopt(min(readings, key=misfits))  # type: ignore[arg-type]


def ignores_a_length(loss: Loss, case: SiglipCase) -> bool:
    """A loss that normalises either tower meant to normalise both."""
    with contextlib.suppress(Rejected, Violation, Discard), trial(case):
        batch = loss.batch(case)
        same = loss.again(batch, batch)
        return any(same.admits(loss(batch.but(**{name: getattr(batch, name) * 8})).loss) for name in "xy")
    return False


def scalars_returned(loss: Loss, original: Any, slots: dict[str, Slot], anchor: SiglipCase) -> int:
    suppose(loss, original, slots)
    try:
        with trial(anchor):
            return len(loss(loss.batch(anchor.but(lengths="unit"))).returned.tensors)
    except Violation as violation:
        raise AuditError(f"The target is not a loss: {violation}. Reduce it in a wrapper.") from None


def misfit(loss: Loss, case: SiglipCase) -> float:
    """Zero if the results are within their bounds, and otherwise the distance from the right loss."""
    try:
        with trial(case):
            batch = loss.batch(case)
            result, expected = loss(batch, loss.wrt(case)), loss.expect(batch)
            gradients = result.gradients()
    except (Rejected, Violation, Discard):
        return math.inf
    bounds = expected.gradients()
    if expected.loss.admits(result.loss) and all(bounds[name].admits(g) for name, g in gradients.items()):
        return 0.0
    return float((result.loss / expected.loss.value).log().abs().nan_to_num(math.inf)) + math.ulp(0)


def learn_start(loss: Loss, original: Any) -> None:
    if not all(slot.owned for slot in loss.slots.values()):
        loss.limits.refuse("own_scalars", because=absent("its caller owns the temperature or the bias"))
        return
    held = {role: getattr(*slot.holder(original)) for role, slot in loss.slots.items()}
    if any(isinstance(value, torch.Tensor) and is_unset(value) for value in held.values()):
        loss.limits.refuse(
            "own_scalars", because=by_fit("it holds a temperature or a bias that looks uninitialised")
        )
        return
    with torch.no_grad():
        loss.start = {role: float(value) for role, value in held.items()}


def graph_size(loss: Loss, case: SiglipCase) -> int:
    """The operations that autograd records: a measure of cost that is the same on every machine."""
    try:
        with trial(case):
            return len(graph_of(loss(loss.batch(case), loss.learnable).raw))
    except (Rejected, Violation):
        return 0


def learn_limits(loss: Loss, anchor: SiglipCase) -> None:
    detect_pace(loss, [anchor.but(width=1), anchor.but(n=1, width=1)])
    if graph_size(loss, anchor.but(n=32)) > 2 * 32**2:
        loss.limits.most_work = PAIR_BY_PAIR_WORK
        loss.notes.append("It works pair by pair, so only small batches were tried.")
    if loss.chunk_slot is None:
        loss.limits.refuse("chunk_size", because=absent("it has no such option"))
    for name, ladder in {"n": SIZES, "width": WIDTHS}.items():
        sizes = [size for size in ladder if anchor.but(**{name: size}).work() <= loss.limits.most_work]
        outcomes = {size: refusal(loss, anchor.but(**{name: size})) for size in sizes}
        restrict_sizes(loss, name, outcomes | {getattr(anchor, name): None})
    if loss.conventions["normalisation"] == "caller":
        loss.limits.refuse("normalises", because=absent("it leaves that to its caller"))
    for name in SCALARS:
        if not loss.slots[name].learnable:
            loss.limits.refuse(
                f"{name}_backward", because=absent(f"`{loss.slots[name].name}` is not learnable")
            )
    probes: dict[str, dict[str, Any]] = {dtype: {"dtype": dtype} for dtype in DTYPES}
    probes |= {"backward": {"grad": "all"}, "float32_scalars": {"float32_scalars": True}}
    for together in (1, 2):
        learn_refusals(loss, anchor, probes, together)
