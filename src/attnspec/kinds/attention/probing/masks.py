"""Finds how a subject wants its masks: which shapes, which encodings, and what True means."""

import math
from functools import partial

from attnspec.core.errors import Misshapen
from attnspec.core.reasons import Reason, absent
from attnspec.infer.attempt import attempt, nearest
from attnspec.kinds.attention.cases import MASK_AXES, PER_SAMPLE, AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit, levelled
from attnspec.kinds.attention.subject import Attend

USUAL_AXES = ("BHLS", "B11S", "LS", "HLS", *PER_SAMPLE)


Shapes = dict[str, Reason | None]  # for each shape of mask, why the subject does not take it


def detect_masks(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    """Find the shapes and encodings of masks. Returns an anchor whose mask fields the subject takes."""
    limits, roles = attend.limits, attend.roles
    if "padding" in roles:
        attend.conventions.detect("padding", lambda: least_misfit(attend, anchor.but(padding="right")))
    if "mask" not in roles:
        for feature in ("bool_mask", "number_mask", *(() if "bias" in roles else ("mask", "bias"))):
            limits.refuse(feature, because=attend.signature.absence)
    if not {"mask", "bias"} & roles.keys():
        return anchor
    masked, shapes = where_masks_are_taken(attend, anchor)
    cases = {
        how: masked.but(mask_encoding=how, mask_axes=axes, bias_axes=axes)
        for how, taken in shapes.items()
        if (axes := next((axes for axes, reason in taken.items() if reason is None), None))
    }
    detect_meaning(attend, cases)
    for how, features in {"bool": ["bool_mask"], "infinite": ["additive_mask", "bias"]}.items():
        for feature in features if how not in cases else ():
            limits.refuse(feature, because=why_not(shapes[how]))
    usable = [how for how in cases if not limits.conflicts(cases[how])]
    if not usable:
        tried = [shapes[how] for how in ("bool", "infinite") if how not in cases]
        limits.refuse("mask", because=why_not(*tried))
        return anchor
    fields = {"mask_encoding": usable[0]}
    for how in usable:
        name = "bias" if how == "infinite" else "mask"
        if f"{name}_axes" not in fields:
            fields[f"{name}_axes"] = cases[how].mask_axes
            square = taken_only_if_square(attend, cases[how], shapes[how])
            for axes, reason in shapes[how].items():
                if reason:
                    limits.refuse(f"{name}_{axes}", *["cross"] * (axes in square), because=reason)
    return anchor.but(**fields)


def taken_only_if_square(attend: Attend, masked: AttentionCase, shapes: Shapes) -> list[str]:
    """Shapes of a rank that it takes only if L = S, as when it mistakes queries for keys."""
    ranks = {len(axes) for axes, reason in shapes.items() if reason is None}
    if attend.pace == "compiled" or (level := levelled(attend, masked)) == masked:
        return []
    square = shapes_taken(attend, level)
    return [axes for axes, reason in square.items() if reason is None and len(axes) not in ranks]


def why_not(*tried: Shapes) -> Reason:
    reasons = (reason for shapes in tried for reason in shapes.values() if reason)
    return nearest(reasons) or absent("no encoding is left")


def where_masks_are_taken(attend: Attend, anchor: AttentionCase) -> tuple[AttentionCase, dict[str, Shapes]]:
    """A subject may take a mask only in self-attention, or only under the causal rule."""
    level, tried = levelled(attend, anchor), []
    for plain in dict.fromkeys([anchor, level, level.but(causal="causal" in attend.roles)]):
        masked = plain.but(mask="random")
        encodings = ("bool", "number", "infinite")
        shapes = {how: shapes_taken(attend, masked.but(mask_encoding=how)) for how in encodings}
        if any(None in taken.values() for taken in shapes.values()):
            return masked, shapes
        tried.append((masked, shapes))
    return tried[0]


def detect_meaning(attend: Attend, cases: dict[str, AttentionCase]) -> None:
    """Each of these readings excuses an answer that would otherwise be wrong, so it must fit exactly."""
    limits, conventions = attend.limits, attend.conventions
    binary = "number" in cases and "binary" in conventions.candidates("float_mask")
    if binary and "float_mask" not in conventions.pinned_by:
        binary = any(least_misfit(attend, cases["number"], mask=p) == 0 for p in ("keep", "block"))
    if "number" in cases:
        conventions["float_mask"] = "binary" if binary else "additive"
    if boolean := cases.get("bool") or (cases["number"] if binary else None):
        conventions.detect("mask", partial(polarity_misfit, attend, boolean))
    elif "number" in cases and "bias" in attend.roles:  # so that its additive masks go in here
        conventions.setdefault("mask", "additive")
    if conventions["mask"] == "additive":
        limits.refuse("bool_mask", because=absent("its mask is additive"))
    if not binary:
        limits.refuse("number_mask", because=absent("it does not read a float mask as 0 or 1"))
    elif "bias" not in attend.roles:
        for feature in ("additive_mask", "bias"):
            limits.refuse(feature, because=absent("a float mask is read as 0 or 1"))


def polarity_misfit(attend: Attend, case: AttentionCase) -> float:
    def adds_booleans() -> bool:
        inputs = case.inputs()
        assert inputs.mask is not None
        added = inputs.but(mask=None, bias=inputs.mask.to(inputs.q.dtype))
        return attend.expect(added).output.admits(attend(inputs).output)

    if attend.conventions["mask"] != "additive":
        return least_misfit(attend, case)
    return 0.0 if attempt(adds_booleans, case).value else math.inf


def shapes_taken(attend: Attend, masked: AttentionCase) -> Shapes:
    """The shape is part of the call's form."""
    reasons: Shapes = {}
    for axes in MASK_AXES:
        if axes in PER_SAMPLE and reasons[PER_SAMPLE[axes]] is None and len(attend.conventions["layout"]) > 2:
            reasons[axes] = absent(f"read as {PER_SAMPLE[axes]}")
        elif attend.pace == "compiled" and axes not in USUAL_AXES:
            reasons[axes] = absent("left out, since each shape is compiled")
        else:
            reasons[axes] = refusal_of_shape(attend, attend.sized(masked.but(mask_axes=axes, bias_axes=axes)))
    return reasons


def refusal_of_shape(attend: Attend, case: AttentionCase) -> Reason | None:
    if limit := attend.limits.against(case.features()):
        return limit.because
    outcome = attempt(lambda: attend(case.inputs()).output, case)
    return absent(str(outcome.violation)) if isinstance(outcome.violation, Misshapen) else outcome.refusal
