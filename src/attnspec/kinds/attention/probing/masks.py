"""Finds how a subject wants its masks: which shapes, which encodings, and what True means."""

import math

from attnspec.core.errors import Misshapen, Rejected, Violation
from attnspec.core.reasons import Reason, absent
from attnspec.core.trial import trial
from attnspec.kinds.attention.arguments import NO_PARAMETER
from attnspec.kinds.attention.cases import MASK_AXES, PER_SAMPLE, AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit
from attnspec.kinds.attention.subject import Attend

USUAL_AXES = ("BHLS", "B11S", "LS", "HLS", *PER_SAMPLE)


def detect_masks(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    """Find the shapes and encodings of masks. Returns an anchor whose mask fields the subject takes."""
    limits, conventions, roles = attend.limits, attend.conventions, attend.signature.roles
    if "padding" in roles:
        conventions.detect("padding", lambda: least_misfit(attend, anchor.but(padding="right")))
    if "mask" not in roles:
        for feature in ("bool_mask", "number_mask", *(() if "bias" in roles else ("mask", "bias"))):
            limits.refuse(feature, because=NO_PARAMETER)
    masked = anchor.but(mask="random")
    shapes = {
        how: shapes_taken(attend, masked.but(mask_encoding=how)) for how in ("bool", "number", "infinite")
    }
    case = {
        how: masked.but(mask_encoding=how, mask_axes=axes, bias_axes=axes)
        for how, taken in shapes.items()
        if (axes := next((axes for axes, reason in taken.items() if reason is None), None))
    }
    # Each of these readings excuses an answer that would otherwise be wrong, so it must fit exactly.
    binary = "number" in case and "binary" in conventions.candidates("float_mask")
    if binary and "float_mask" not in conventions.pinned_by:
        polarities = [p for p in conventions.candidates("mask") if p != "additive"]
        binary = any(least_misfit(attend, case["number"], mask=polarity) == 0 for polarity in polarities)
    if "number" in case:
        conventions["float_mask"] = "binary" if binary else "additive"
    if boolean := case.get("bool") or (case["number"] if binary else None):

        def polarity_misfit() -> float:
            if conventions["mask"] != "additive":
                return least_misfit(attend, boolean)
            return 0.0 if adds_booleans(attend, boolean) else math.inf

        conventions.detect("mask", polarity_misfit)
    if conventions["mask"] == "additive":
        limits.refuse("bool_mask", because=absent("its mask is additive"))
    if not binary:
        limits.refuse("number_mask", because=absent("a float mask is a bias"))
    elif "bias" not in roles:
        for feature in ("additive_mask", "bias"):
            limits.refuse(feature, because=absent("a float mask is read as 0 or 1"))
    for how, features in {"bool": ["bool_mask"], "infinite": ["additive_mask", "bias"]}.items():
        for feature in features if how not in case else ():
            limits.refuse(feature, because=shapes[how]["BHLS"] or NO_PARAMETER)
    usable = [how for how in case if not limits.conflicts(case[how])]
    if not usable:
        limits.refuse("mask", because=shapes["bool"]["BHLS"] or absent("no encoding is left"))
        return anchor
    fields = {"mask_encoding": usable[0]}
    for how in usable:
        name = "bias" if how == "infinite" else "mask"
        if f"{name}_axes" not in fields:
            fields[f"{name}_axes"] = case[how].mask_axes
            for axes, reason in shapes[how].items():
                if reason:
                    limits.refuse(f"{name}_{axes}", because=reason)
    return anchor.but(**fields)


def shapes_taken(attend: Attend, masked: AttentionCase) -> dict[str, Reason | None]:
    """For each shape of mask, why the subject does not take it. The shape is part of the call's form."""
    reasons: dict[str, Reason | None] = {}
    for axes in MASK_AXES:
        case = attend.adapt(masked.but(mask_axes=axes, bias_axes=axes))
        limit = attend.limits.against(case.features())
        reasons[axes] = limit.because if limit else None
        if attend.pace == "compiled" and axes not in USUAL_AXES:
            reasons[axes] = absent("left out, since each shape is compiled")
        if axes in PER_SAMPLE and reasons[PER_SAMPLE[axes]] is None and len(attend.conventions["layout"]) > 2:
            reasons[axes] = absent(f"read as {PER_SAMPLE[axes]}")
        try:
            with trial(case):
                _ = reasons[axes] or attend(case.inputs()).output
        except Rejected as rejection:
            reasons[axes] = rejection.reason
        except Misshapen as violation:
            reasons[axes] = absent(str(violation))
        except Violation:
            pass
    return reasons


def adds_booleans(attend: Attend, case: AttentionCase) -> bool:
    with trial(case):
        inputs = case.inputs()
        assert inputs.mask is not None
        added = inputs.but(mask=None, bias=inputs.mask.to(inputs.q.dtype))
        try:
            output = attend(inputs).output
        except (Rejected, Violation):
            return False
        return attend.expect(added).output.admits(output)
