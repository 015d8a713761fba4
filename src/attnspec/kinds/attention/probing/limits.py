"""Learns what an attention function does not take. Only raising counts: a wrong answer is never a limit."""

import inspect
from typing import Any

from torch import Tensor

from attnspec.core.errors import AuditError, Rejected, Violation
from attnspec.core.options import DTYPES
from attnspec.core.reasons import Reason, absent, by_fit, by_user, gap
from attnspec.core.trial import trial
from attnspec.infer.attempt import learn_refusals, refusal, restrict_sizes
from attnspec.kinds.attention import layouts
from attnspec.kinds.attention.arguments import NO_PARAMETER
from attnspec.kinds.attention.cases import LENGTHS, WIDTHS, AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit, misfit
from attnspec.kinds.attention.subject import Attend, Result, Slot
from attnspec.search.pace import detect_pace, seconds

Probes = dict[str, dict[str, Any]]  # for each feature, the changes to the anchor that call for it
OPTIONS: Probes = {
    "causal": {"causal": True},
    "non_causal": {"causal": False},
    "backward": {"grad": "q k v"},
    "scale": {"scale": 0.37},
    "nonpositive_scale": {"scale": 0.0},
    "softcap": {"softcap": 2.0},
    "sinks": {"sinks": "normal"},
    "window": {"window": (2, 2)},
    "offset": {"offset": 1, "causal": True},
    "negative_offset": {"offset": -1, "causal": True},
    "lengths": {"lengths": "keys"},
    "query_lengths": {"lengths": "both"},
    "empty_sequences": {"lengths": "some_empty"},
    "padding": {"padding": "right"},
    "dropout": {"dropout": 0.5},
    "eval": {"training": False},
    "weights": {"returns": "weights"},
    "lse": {"returns": "lse"},
    "bias": {"bias": "normal"},
    "bool_mask": {"mask": "random", "mask_encoding": "bool"},
    "number_mask": {"mask": "random", "mask_encoding": "number"},
    "additive_mask": {"mask": "random", "mask_encoding": "infinite"},
    "float32_bias": {"bias": "normal", "float32_bias": True},
    "bias_backward": {"bias": "normal", "grad": "all"},
    "strides": {"strides": "all padded"},
    "inner_strides": {"strides": "all sliced"},
}
LONGEST_SQUARE = 2051  # the most tokens that any law gives to self-attention
LSE_LAYOUTS = ("BHL", "BLH", "BHLD", "BLHD", "HT", "TH", "BL", "BLD", "HL", "LH", "L", "LD")


def declare(attend: Attend) -> None:
    """Limits that the subject does not enforce, given with --set."""
    size = attend.declared_size
    step, longest = size("length_multiple") or 1, size("max_length") or LENGTHS[-1]
    lengths = sorted({n for length in LENGTHS if (n := -(-length // step) * step) <= longest})
    step, least, most = size("width_multiple") or 1, size("min_width") or 1, size("max_width") or WIDTHS[-1]
    widths = sorted({w for width in WIDTHS if least <= (w := -(-width // step) * step) <= most})
    if not lengths or not widths:
        raise AuditError("The declared limits leave no length or no head width to test.")
    if lengths != LENGTHS:
        for name in ("queries", "keys"):
            attend.limits.restrict(name, lengths, by_user("declared with --set"))
    if widths != WIDTHS:
        for name in ("width", "value_width"):
            attend.limits.restrict(name, widths, by_user("declared with --set"))


def learn_own_width(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    """An object built for one head width, which it holds as D, √D or 1/√D, is tested at that width."""
    if inspect.isroutine(attend.function) or not least_misfit(attend, anchor.but(scores="normal")):
        return anchor
    held = {**getattr(attend.function, "__dict__", {}), **getattr(attend.function, "_buffers", {})}.values()
    numbers = [
        float(x) for x in held if type(x) in (int, float) or (isinstance(x, Tensor) and x.numel() == 1)
    ]
    widths = {round(x**power) for x in numbers if 1e-3 < x < 1e3 for power in (1, 2, -2)}
    for width in sorted(widths & set(range(2, 2 * WIDTHS[-1] + 1))):
        if not least_misfit(attend, anchor.but(scores="normal", width=width)):
            attend.limits.restrict("width", [width], by_fit("its scale is fixed"))
            attend.notes.append(f"Its scale is fixed for a head width of {width}, so no other was tried.")
            return anchor.but(width=width)
    return anchor


def learn_shapes(attend: Attend, anchor: AttentionCase) -> None:
    layout = attend.conventions["layout"]
    for feature, axes in {"batches": "BT", "heads": "HE", "gqa": "HE"}.items():
        if not set(axes) & set(layout):
            attend.limits.refuse(feature, because=absent(f"the layout {layout} has no such axis"))
    for feature, field in {"batches": "batch", "heads": "kv_heads"}.items():
        learn_refusals(
            attend, anchor, {feature: {field: 2}} if getattr(anchor, field) == 1 else {}, together=1
        )
    small = anchor.but(batch=1, kv_heads=1)
    learn_pace(attend, anchor)
    learn_sizes(attend, small, "width", WIDTHS, sentinels=(1, 3, 24, 256))
    if anchor.queries is None:
        learn_sizes(
            attend, small, "keys", [n for n in LENGTHS if n <= LONGEST_SQUARE], sentinels=(1, 3, 130, 1025)
        )
    else:
        learn_sizes(attend, small, "keys", LENGTHS, (1, 3, 130, 1025))
        learn_sizes(attend, small, "queries", LENGTHS, (1, 3, 130, 1025))
    for twin, name in {"value_width": "width", "queries": "keys"}.items():
        limits = attend.limits
        if (
            name in limits.sizes
            and twin not in limits.sizes
            and (twin == "value_width" or anchor.queries is None)
        ):
            limits.restrict(twin, limits.sizes[name], limits.sizes_because[name])


def learn_pace(attend: Attend, anchor: AttentionCase) -> None:
    """A subject that loops over single scores is slow, not hung, so it is spared the large cases."""
    # An axis of one makes a compiler specialise again, even for shapes that it treats as dynamic.
    detect_pace(attend, [anchor.but(kv_heads=1), small := anchor.but(batch=1, kv_heads=1)])
    for length in (32, 128, 512) if attend.pace != "compiled" else ():
        case = attend.adapt(small.but(queries=None, keys=length))
        taken = min(seconds(attend, case), seconds(attend, case))
        if taken > attend.options.timeout / 100:
            attend.limits.most_work = case.work()
            attend.notes.append(f"It is slow, so no case is larger than one head of {case.keys} tokens.")
            return
        if taken * (LONGEST_SQUARE / case.keys) ** 2 < attend.options.timeout / 10:
            return


def learn_sizes(
    attend: Attend,
    anchor: AttentionCase,
    name: str,
    ladder: list[int],
    sentinels: tuple[int, ...],
) -> None:
    """Try every size only if one of a few awkward ones is refused."""

    def refusal_of(size: int) -> Reason | None:
        case = attend.adapt(anchor.but(**{name: size}))
        if case.work() > attend.limits.most_work or (reason := refusal(attend, case)) is None:
            return None
        # It may only mind having more queries than keys, which is a feature of its own.
        level = case.but(queries=None, keys=size)
        return None if case.rows > case.keys and size <= 1025 and refusal(attend, level) is None else reason

    if any(map(refusal_of, (3,) if attend.pace == "compiled" else sentinels)):
        outcomes = {size: refusal_of(size) for size in attend.limits.sizes.get(name, ladder)}
        restrict_sizes(attend, name, outcomes | {getattr(anchor, name): None})


def learn_options(attend: Attend, anchor: AttentionCase) -> Probes:
    """Try each feature alone and each pair of them. Returns the probes of those that it takes."""
    limits = attend.limits
    fewer, more = (anchor.rows, anchor.keys) if anchor.queries else (anchor.keys, 2 * anchor.keys + 1)
    probes: Probes = {dtype: {"dtype": dtype} for dtype in DTYPES}
    probes |= {
        "more_keys": {"queries": fewer, "keys": more},
        "more_queries": {"queries": more, "keys": fewer},
        "gqa": {"kv_heads": 1, "group": 4},
        "kv_groups": {"kv_heads": 2, "group": 2},
        "value_width": {"value_width": anchor.width * 2 if anchor.width < 128 else anchor.width // 2},
        **OPTIONS,
    }
    # Options are tried on equal lengths, so that "causal needs L = S" is not mistaken for "no causal".
    level = attend.adapt(anchor.but(queries=None))
    base = level if refusal(attend, level) is None else anchor
    for window in (
        attend.conventions.candidates("window") if {"window"} & attend.signature.roles.keys() else ()
    ):
        attend.conventions["window"] = window
        if any(
            refusal(attend, attend.adapt(base.but(window=(2, 2), causal=c))) is None for c in (False, True)
        ):
            break
    if reason := refusal(attend, attend.adapt(base.but(**OPTIONS["window"]))):  # perhaps only without causal
        limits.refuse("window", "non_causal", because=reason)
        probes["window"] = OPTIONS["window"] | OPTIONS["causal"]
    if "training" not in attend.signature.roles:  # a module in eval mode may still obey an explicit rate
        limits.refuse("eval", because=NO_PARAMETER)
    for returns in ("weights", "lse", "weights lse"):
        locate_extras(attend, anchor.but(returns=returns))
    for name, changes in probes.items():
        narrow = name == "float32_bias" and limits.allow("float64")
        learn_refusals(attend, base.but(dtype="float64") if narrow else base, {name: changes}, together=1)
    for feature in ("offset", "window"):  # their probes need the causal rule, which it may lack
        if not {feature, f"{feature}_left"} & attend.signature.roles.keys():
            limits.refuse(feature, because=NO_PARAMETER)
    if not limits.allow("window"):
        limits.refused.pop(frozenset(("window", "non_causal")), None)
    if not limits.allow("more_keys") and not limits.allow("more_queries"):
        limits.refuse("cross", because=by_fit("it needs as many queries as keys"))
    taken = {
        name: changes
        for name, changes in probes.items()
        if not limits.conflicts(attend.adapt(base.but(**changes)))
    }
    if attend.pace != "compiled":
        learn_refusals(attend, base, taken, together=2)
    return taken


def locate_extras(attend: Attend, case: AttentionCase) -> None:
    """Find the weights and the log-sum-exp among the returned tensors, by their shapes."""
    asked, roles = tuple(case.returns.split()), attend.signature.roles
    index, layout = attend.slots[()]["output"]
    attend.slots[asked] = slots = {"output": (index, layout)}
    if not attend.limits.allow(*asked):
        return
    try:
        with trial(case):
            result = attend(case.but(scores="normal").inputs())
    except (Rejected, Violation):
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
            attend.limits.refuse(*asked, because=gap("returned in an unknown shape"))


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


def learn_fewer_axes(attend: Attend, anchor: AttentionCase, probes: Probes) -> None:
    """Code written for four axes owes nothing to three, unless the API that it copies promises them."""
    layout = attend.conventions["layout"]
    promised = "torch" in attend.signature.apis and "layout" in attend.conventions.pinned_by
    for axes in (3, 2):
        feature = f"{axes}_axes"
        if layout not in ("BHLD", "BLD") or len(layout) <= axes:
            attend.limits.refuse(
                feature, because=NO_PARAMETER if len(layout) <= axes else absent(f"not part of {layout}")
            )
            continue
        for name in ("more_keys", "more_queries", "causal", "bool_mask", "additive_mask", "backward"):
            full = attend.adapt(anchor.but(**probes.get(name, {}), scores="normal"))
            case = attend.adapt(full.but(axes=axes))
            if attend.limits.conflicts(case):
                continue
            off_by = misfit(attend, case)
            reason = refusal(attend, case)
            if not reason and (
                off_by == float("inf") or (off_by and not promised and not misfit(attend, full))
            ):
                reason = absent("it computes something else")
            if reason:
                attend.limits.refuse(feature, *([] if name.startswith("more") else [name]), because=reason)
