"""Learns which sizes and how many axes an attention function takes."""

import math

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, Source, absent, by_user
from attnspec.infer.attempt import learn_refusals, refusal, restrict_sizes
from attnspec.kinds.attention.cases import LENGTHS, WIDTHS, AttentionCase
from attnspec.kinds.attention.probing.anchor import misfit
from attnspec.kinds.attention.probing.domain import Probes
from attnspec.kinds.attention.subject import Attend
from attnspec.search.pace import detect_pace, seconds

LONGEST_SQUARE = 2051  # the most tokens that any law gives to self-attention
# Every size is tried only if one of these awkward ones is refused.
AWKWARD = {"width": (1, 3, 24, 256), "keys": (1, 3, 130, 1025), "queries": (1, 3, 130, 1025)}
LONGEST_FLAGGED = 513  # a size on the far side of a flag costs a whole square
Outcomes = dict[int, Reason | None]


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


def learn(attend: Attend, anchor: AttentionCase) -> None:
    layout = attend.conventions["layout"]
    for feature, axes in {"batches": "BT", "heads": "HE", "gqa": "HE"}.items():
        if not set(axes) & set(layout):
            attend.limits.refuse(feature, because=absent(f"the layout {layout} has no such axis"))
    for feature, field in {"batches": "batch", "heads": "kv_heads"}.items():
        learn_refusals(
            attend, anchor, {feature: {field: 2}} if getattr(anchor, field) == 1 else {}, together=1
        )
    learn_pace(attend, anchor)
    small, limits = anchor.but(batch=1, kv_heads=1), attend.limits
    learn_sizes(attend, small, "width", WIDTHS)
    if anchor.queries is None:
        learn_sizes(attend, small, "keys", [n for n in LENGTHS if n <= LONGEST_SQUARE])
    else:
        learn_sizes(attend, small, "keys", LENGTHS)
        learn_sizes(attend, small, "queries", LENGTHS)
    twins = {"value_width": "width"} | ({"queries": "keys"} if anchor.queries is None else {})
    for twin, name in twins.items():
        if name in limits.sizes and twin not in limits.sizes:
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


def learn_sizes(attend: Attend, anchor: AttentionCase, name: str, ladder: list[int]) -> None:
    ladder = attend.limits.sizes.get(name, ladder)
    outcomes = outcomes_of(attend, anchor, name, ladder)
    flagged = attend.sized(anchor.but(causal=True, queries=None))
    has_a_flag = "causal" in attend.roles and not anchor.causal and attend.pace != "compiled"
    if has_a_flag and refusal(attend, flagged) is None:
        affordable = [size for size in ladder if size <= max(LONGEST_FLAGGED, ladder[0])]
        with_flag = outcomes_of(attend, flagged, "keys" if name == "queries" else name, affordable)
        outcomes = split_by_flag(attend, name, outcomes, with_flag)
    restrict_sizes(attend, name, outcomes | {getattr(anchor, name): None})


def outcomes_of(attend: Attend, anchor: AttentionCase, name: str, ladder: list[int]) -> Outcomes:
    def refusal_of(size: int) -> Reason | None:
        case = attend.sized(anchor.but(**{name: size}))
        if case.work() > attend.limits.most_work or (reason := refusal(attend, case)) is None:
            return None
        # It may only mind having more queries than keys, which is a feature of its own.
        level = case.but(queries=None, keys=size)
        return None if case.rows > case.keys and size <= 1025 and refusal(attend, level) is None else reason

    awkward = (3,) if attend.pace == "compiled" else [min(size, ladder[-1]) for size in AWKWARD[name]]
    is_picky = any(map(refusal_of, awkward))
    # A size that another limit moves is not tried, so nothing is learnt about it.
    tried = [size for size in ladder if getattr(attend.sized(anchor.but(**{name: size})), name) == size]
    return {size: refusal_of(size) if is_picky else None for size in tried}


def split_by_flag(attend: Attend, name: str, without: Outcomes, with_flag: Outcomes) -> Outcomes:
    """Keep a size that it takes on one side of its causal flag, and refuses on purpose on the other."""
    either = dict(without)
    for causal, (own, other) in {False: (without, with_flag), True: (with_flag, without)}.items():
        lost = {
            size: reason
            for size, reason in own.items()
            if reason and reason.source is Source.REFUSAL and size in other and other[size] is None
        }
        if lost:
            either |= dict.fromkeys(lost)
            attend.sizes_by_flag[name, causal] = tuple(size for size, reason in own.items() if not reason)
            side, (size, reason) = "with" if causal else "without", next(iter(lost.items()))
            attend.notes.append(
                f"It takes fewer sizes {side} the causal rule. At {name} {size}, it {reason}."
            )
    return either


def learn_fewer_axes(attend: Attend, anchor: AttentionCase, probes: Probes) -> None:
    """Code written for four axes owes nothing to three, unless the API that it copies promises them."""
    layout = attend.conventions["layout"]
    promised = "torch" in attend.signature.apis and "layout" in attend.conventions.pinned_by
    for axes in (3, 2):
        feature = f"{axes}_axes"
        if layout not in ("BHLD", "BLD") or len(layout) <= axes:
            attend.limits.refuse(feature, because=absent(f"not part of {layout}"))
            continue
        for name in ("more_keys", "more_queries", "causal", "bool_mask", "additive_mask", "backward"):
            full = attend.adapt(anchor.but(**probes.get(name, {}), scores="normal"))
            case = attend.adapt(full.but(axes=axes))
            if attend.limits.conflicts(case):
                continue
            off_by = misfit(attend, case)
            reason = refusal(attend, case)
            if not reason and (off_by == math.inf or (off_by and not promised and not misfit(attend, full))):
                reason = absent("it computes something else")
            if reason:
                attend.limits.refuse(feature, *([] if name.startswith("more") else [name]), because=reason)
