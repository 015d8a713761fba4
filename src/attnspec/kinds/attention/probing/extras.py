"""Finds the weights and the log-sum-exp among the returned tensors, by their shapes."""

from attnspec.core.contract import SPARE_RESULTS
from attnspec.core.reasons import absent, gap
from attnspec.infer.attempt import attempt
from attnspec.kinds.attention import layouts
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend, Result, Slot

LSE_LAYOUTS = ("BHL", "BLH", "BHLD", "BLHD", "HT", "TH", "BL", "BLD", "HL", "LH", "L", "LD")


def locate_extras(attend: Attend, anchor: AttentionCase) -> None:
    for returns in ("weights", "lse", "weights lse"):
        locate(attend, anchor.but(returns=returns, scores="normal"))
    returned = attempt(lambda: len(attend(anchor.inputs()).returned.tensors), anchor).otherwise(0)
    if returned > max(map(len, attend.slots.values())):
        attend.caveats.append(SPARE_RESULTS)


def locate(attend: Attend, case: AttentionCase) -> None:
    asked, roles = tuple(case.returns.split()), attend.roles
    attend.slots[asked] = slots = {"output": attend.slots[()]["output"]}
    if not attend.limits.allow(*asked) or not (result := attempt(lambda: attend(case.inputs()), case).value):
        return
    for name in asked:
        found = extra_slots(result, name, taken=[slot[0] for slot in slots.values()])
        if name not in roles:  # unasked-for extras must prove what they are: scores go negative
            positive = [
                slot for slot in found if name == "lse" or not (result.returned.tensors[slot[0]] < 0).any()
            ]
            found = positive if len({slot[0] for slot in positive}) == 1 else []
        if found:
            slots[name] = found[0]
        elif name not in roles:
            attend.limits.refuse(*asked, because=absent("not returned"))
        elif len(result.returned.tensors) > len(slots):  # otherwise the option was ignored, which is a fault
            attend.limits.refuse(*asked, because=gap("it is returned in no shape that is specified"))


def extra_slots(result: Result, name: str, taken: list[int]) -> list[Slot]:
    batch, heads, _, _ = result.inputs.scores_shape
    candidates = [
        layout
        for layout in (LSE_LAYOUTS if name == "lse" else layouts.PADDED)
        if (batch == 1 or {"B", "T"} & set(layout)) and (heads == 1 or "H" in layout)
    ]
    return [
        (index, layout)
        for index, tensor in enumerate(result.returned.tensors)
        for layout in candidates
        if index not in taken and tensor.is_floating_point() and tensor.shape == result.shape_in(name, layout)
    ]
