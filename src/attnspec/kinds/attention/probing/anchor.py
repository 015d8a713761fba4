"""Finds the anchor: one plain call that the subject takes. Every later probe is a variation of it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby, product
from typing import Any

from attnspec.core.reasons import Reason, gap
from attnspec.infer.attempt import attempt, refusal, takes_no_call
from attnspec.infer.declarations import name_of
from attnspec.infer.signatures import REQUIRED
from attnspec.kinds.attention import layouts
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.options import OPTIONS
from attnspec.kinds.attention.signature import WRAPPER
from attnspec.kinds.attention.subject import Attend, Result

# (queries, keys, width). Sizes differ where they can, so that a shape tells its axes apart.
SIZES = [(5, 7, 8), (7, 7, 8), (5, 7, 64), (7, 7, 64), (32, 48, 16), (1, 7, 64), (128, 256, 64)]
SIZES += [(256, 256, 64), (256, 256, 128), (64, 64, 32), (1, 256, 128)]
# An axis of one broadcasts by accident, so those go last.
BATCHES_AND_HEADS = [(2, 3), (1, 3), (2, 1), (1, 1)]
PACKING = {"query_starts", "key_starts", "query_lengths"}  # alone, these need no lengths in the case
DTYPES = ("float32", "float16", "bfloat16", "float64")


def misfit(attend: Attend, case: AttentionCase, **oracle_only: Any) -> float:
    """Zero if the subject is right on `case` under the present conventions; else how far off it is."""

    def distance() -> float:
        inputs = case.inputs()
        actual, expected = attend(inputs).output, attend.expect(inputs.but(**oracle_only)).output
        wrong = expected.ratios(actual) > 1
        return float((actual - expected.value)[wrong].abs().nan_to_num(1e9, 1e9).sum())

    return attempt(distance, case).otherwise(math.inf)


def causal_readings(attend: Attend, case: AttentionCase) -> Iterator[tuple[dict[str, str], bool]]:
    """Before its conventions are known: each corner, and whether the causal rule is then in force."""
    yield {}, case.causal
    if "causal" not in attend.roles or case.causal:
        for corner in attend.conventions.candidates("causal"):
            yield {"causal": corner}, True


def least_misfit(
    attend: Attend, case: AttentionCase, scale: float | None = None, **conventions: str
) -> float:
    """The misfit under `conventions` and its best causal reading. Only the oracle is told the `scale`."""
    misfits = []
    for reading, causal in causal_readings(attend, case):
        with attend.conventions.supposing(**conventions, **reading):
            misfits.append(misfit(attend, case, causal=causal, scale=scale or case.scale))
    return min(misfits)


def levelled(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    """With as many queries as keys, if it takes that."""
    level = attend.sized(anchor.but(queries=None))
    return level if refusal(attend, level) is None else anchor


def find_anchor(attend: Attend) -> AttentionCase:
    """Prefer the layout with most axes; among equals, the one under which the answer is right."""
    reasons: list[Reason] = []
    misshapen: list[tuple[AttentionCase, dict[str, Any], dict[str, str]]] = []
    families = [list(family) for _, family in groupby(candidate_layouts(attend), key=rank_of)]
    for (batch, heads), family in product(BATCHES_AND_HEADS, families):
        for case in candidate_cases(attend, batch, heads):
            taken = []
            for layout in family:
                attend.conventions["layout"] = layout
                fitted = attend.sized(case)
                outcome = attempt(partial(attend, fitted.inputs()), fitted)
                if outcome.value is None:
                    reasons.append(outcome.refusal or gap(str(outcome.violation).removeprefix("it ")))
                    continue
                taken += [(fitted, layout, slot) for slot in output_slots(attend, outcome.value)]
                misshapen.append((fitted, attend.limits.always, dict(attend.conventions)))
            if taken:
                return settle(attend, *min(taken, key=lambda found: wrongness(attend, *found)))
    if not misshapen:
        raise takes_no_call(attend, reasons, WRAPPER.format(name=name_of(attend.function)))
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
    required = {role for role in attend.roles if signature.default(role) is REQUIRED}
    needed = [option for option in OPTIONS.values() if required & option.roles.keys() - PACKING]
    neutral = {name: value for option in needed for name, value in (option.neutral or {}).items()}
    forms: list[dict[str, Any]] = [{}]
    if {"mask", "bias"} & neutral.keys():
        spellings = product(("bool", "infinite"), ("BHLS", "LS", "BLS", "BS"))
        forms = [{"mask_encoding": how, "mask_axes": axes, "bias_axes": axes} for how, axes in spellings]
    variants: list[tuple[dict[str, Any], dict[str, Any]]] = [({}, {})]
    variants += [(neutral, form) for form in forms if neutral]
    spelt = [name for name in ("window", "dropout") if name in required]
    readings = [
        dict(zip(spelt, each, strict=True)) for each in product(*map(attend.conventions.candidates, spelt))
    ]
    calls = list(product(SIZES, DTYPES, variants, readings))
    if "causal" in attend.roles:  # last, since a subject that takes any other call is not always causal
        calls += [
            (size, dtype, (always | {"causal": True}, form), r) for size, dtype, (always, form), r in calls
        ]
    for (queries, keys, width), dtype, (always, form), reading in calls:
        attend.limits.always = always
        attend.conventions.update(reading)
        sizes = {"queries": None if queries == keys else queries, "keys": keys, "width": width}
        case = AttentionCase(
            batch=batch, kv_heads=heads, dtype=dtype, scores="zero", values="normal", **sizes, **form
        )
        if not attend.limits.conflicts(attend.sized(case)):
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
    inverted = (least_misfit(attend, case, mask="block"), least_misfit(attend, case, padding="keep"))
    return bool(least_misfit(attend, case)) and all(inverted)


def settle(attend: Attend, case: AttentionCase, layout: str, slot: tuple[int, str]) -> AttentionCase:
    attend.conventions.update(layout=layout, output_layout=slot[1])
    attend.slots[()] = {"output": slot}
    return case
