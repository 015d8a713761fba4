"""Finds the anchor: one plain call that the subject takes. Every later probe is a variation of it."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, product
from typing import Any

from attnspec.core.errors import AuditError, Discard, Rejected, Violation
from attnspec.core.trial import trial
from attnspec.infer.signatures import REQUIRED
from attnspec.kinds.attention import layouts
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.signature import WRAPPER
from attnspec.kinds.attention.subject import Attend, Result

# (queries, keys, width). Sizes differ where they can, so that a shape tells its axes apart.
SIZES = [(5, 7, 8), (7, 7, 8), (5, 7, 64), (7, 7, 64), (32, 48, 16), (1, 7, 64), (128, 256, 64)]
SIZES += [(256, 256, 64), (256, 256, 128), (64, 64, 32), (1, 256, 128)]
BATCHES_AND_HEADS = [
    (2, 3),
    (1, 3),
    (2, 1),
    (1, 1),
]  # an axis of one broadcasts by accident, so those go last
DTYPES = ("float32", "float16", "bfloat16", "float64")
# For an option that a subject cannot do without, the value that changes nothing, or the least.
NEUTRAL: dict[str, dict[str, Any]] = {
    "mask": {"mask": "all"},
    "bias": {"bias": "zero"},
    "padding": {"padding": "all"},
    "key_lengths": {"lengths": "full"},
    "sinks": {"sinks": "negligible"},
    "window": {"window": (20_000, 20_000)},
    "window_left": {"window": (20_000, 20_000)},
    "softcap": {"softcap": 50.0},
}


def misfit(attend: Attend, case: AttentionCase, name: str = "output") -> float:
    """Zero if the subject is right on `case` under the present conventions; else how far off it is."""
    try:
        with trial(case):
            inputs = case.inputs()
            actual, expected = attend(inputs)[name], getattr(attend.expect(inputs), name)
    except (Rejected, Violation, Discard):
        return math.inf
    wrong = expected.ratios(actual) > 1
    return float((actual - expected.value)[wrong].abs().nan_to_num(1e9, 1e9).sum())


def least_misfit(attend: Attend, case: AttentionCase, **conventions: str) -> float:
    """The misfit under `conventions`, before it is known whether the subject is always causal."""
    readings = [conventions]
    if "causal" not in attend.signature.roles or case.causal:
        corners = attend.conventions.candidates("causal")
        always = {} if case.causal else {"causality": "always"}
        readings += [conventions | always | {"causal": corner} for corner in corners]
    misfits = []
    for reading in readings:
        with attend.conventions.supposing(**reading):
            misfits.append(misfit(attend, case.but(causal=case.causal or "causality" in reading)))
    return min(misfits)


def find_anchor(attend: Attend) -> AttentionCase:
    """Prefer the layout with most axes; among equals, the one under which the answer is right."""
    reasons: Counter[str] = Counter()
    misshapen: list[tuple[AttentionCase, dict[str, Any], dict[str, str]]] = []
    families = [list(family) for _, family in groupby(candidate_layouts(attend), key=rank_of)]
    for (batch, heads), family in product(BATCHES_AND_HEADS, families):
        for case in candidate_cases(attend, batch, heads):
            taken = []
            for layout in family:
                attend.conventions["layout"] = layout
                fitted = attend.adapt(case)
                try:
                    with trial(fitted):
                        result = attend(fitted.inputs())
                except (Rejected, Violation) as refusal:
                    reasons[str(refusal)] += 1
                    continue
                taken += [(fitted, layout, slot) for slot in output_slots(attend, result)]
                misshapen.append((fitted, attend.limits.always, dict(attend.conventions)))
            if taken:
                return settle(attend, *min(taken, key=lambda found: wrongness(attend, *found)))
    if not misshapen:
        reason = next(iter(reasons), "no dtype is left to try")
        name = getattr(attend.function, "__name__", "your_function")
        raise AuditError(
            f"It took none of the {reasons.total()} calls tried, in any layout, size or dtype. The first: "
            f"{reason}\nIf it needs a GPU, add --device cuda. If its call is unusual:\n"
            + WRAPPER.format(name=name)
        )
    case, attend.limits.always, conventions = misshapen[0]  # the laws will say what is wrong with the shape
    attend.conventions.update(conventions)
    return settle(attend, case, conventions["layout"], (0, conventions["layout"]))


def rank_of(layout: str) -> int:
    return 4 if layout == "BLE" else len(layout)


def candidate_layouts(attend: Attend) -> list[str]:
    roles = attend.signature.roles
    if "layout" in attend.conventions.pinned_by:
        return [attend.conventions["layout"]]
    if "query_starts" in roles:
        return list(layouts.PACKED)
    return (
        [*layouts.MERGED[:1], *layouts.PADDED[:3], *layouts.MERGED[1:]]
        if "heads" in roles
        else list(layouts.PADDED)
    )


def candidate_cases(attend: Attend, batch: int, heads: int) -> Iterator[AttentionCase]:
    signature = attend.signature
    required = [role for role in NEUTRAL if role in signature.roles and signature.default(role) is REQUIRED]
    neutral = {name: value for role in required for name, value in NEUTRAL[role].items()}
    forms: list[dict[str, Any]] = [{}]
    if {"mask", "bias"} & neutral.keys():
        spellings = product(("bool", "infinite"), ("BHLS", "LS", "BLS", "BS"))
        forms = [{"mask_encoding": how, "mask_axes": axes, "bias_axes": axes} for how, axes in spellings]
    variants: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, {})]
    variants += [(neutral, form) for form in forms if neutral]
    variants += [({"causal": True}, {})] if "causal" in signature.roles else []
    windows = attend.conventions.candidates("window") if "window" in required else [None]
    for (queries, keys, width), dtype, (always, form), window in product(SIZES, DTYPES, variants, windows):
        attend.limits.always = always
        if window:
            attend.conventions["window"] = window
        sizes = {"queries": None if queries == keys else queries, "keys": keys, "width": width}
        case = AttentionCase(
            batch=batch, kv_heads=heads, dtype=dtype, scores="zero", values="normal", **sizes, **form
        )
        if not attend.limits.conflicts(attend.adapt(case)):
            yield case


def output_slots(attend: Attend, result: Result) -> list[tuple[int, str]]:
    layout = attend.conventions["layout"]
    candidates = [layout, *(other for other in ("BHLD", "BLHD", "BLE") if rank_of(layout) == 4)]
    if "output_layout" in attend.conventions.pinned_by:
        candidates = [attend.conventions["output_layout"]]
    return [
        (index, candidate)
        for index, tensor in enumerate(result.returned.tensors)
        for candidate in dict.fromkeys(candidates)
        if tensor.shape == result.shape_in("output", candidate)
    ]


def wrongness(attend: Attend, case: AttentionCase, layout: str, slot: tuple[int, str]) -> bool:
    """Whether this reading is wrong even for a subject that is always causal or takes masks inverted."""
    settle(attend, case, layout, slot)
    return all(least_misfit(attend, case, **other) for other in ({}, {"mask": "block"}, {"padding": "keep"}))


def settle(attend: Attend, case: AttentionCase, layout: str, slot: tuple[int, str]) -> AttentionCase:
    attend.conventions.update(layout=layout, output_layout=slot[1])
    attend.slots[()] = {"output": slot}
    return case
