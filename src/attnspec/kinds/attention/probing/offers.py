"""What an attention function offers, and so owes."""

from torch.autograd.function import BackwardCFunction

from attnspec.core.backward import graph_of
from attnspec.core.contract import Offer
from attnspec.infer.attempt import attempt
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.options import OPTIONS, PARTS, Option
from attnspec.kinds.attention.probing.domain import Probes
from attnspec.kinds.attention.subject import Attend

# Each is passed only along with one of these other roles.
COMPANIONS = {"query_lengths": {"key_lengths"}, "key_starts": {"query_starts"}, "training": {"dropout"}}


def record_offers(attend: Attend, base: AttentionCase, probes: Probes) -> None:
    attend.plain = frozenset(base.features())
    idle = idle_roles(attend)
    attend.unexercised = [*attend.signature.unbound, *(attend.roles[role] for role in idle)]
    for option in OPTIONS.values():
        for role in option.roles:
            if role in attend.roles and role not in idle:
                attend.offers.append(offer_of(attend, option, role, base, probes))
    if has_its_own_backward(attend, base):
        attend.offers.append(Offer("its backward pass", "backward", OPTIONS["backward"].clause, certain=True))
    if not attend.signature.readable:
        attend.caveats.append("its signature could not be read, so it got only q, k and v (see --like)")


def idle_roles(attend: Attend) -> list[str]:
    """Those that no call puts to use."""
    roles = attend.roles.keys()
    idle = {role for role, companions in COMPANIONS.items() if not companions & roles}
    if "query_starts" in roles:
        idle |= {"key_lengths", "query_lengths"}
    if "window_right" in roles:
        idle.add("window")
    elif "window" in roles:
        idle.add("window_left")
    return [role for role in roles if role in idle]


def offer_of(attend: Attend, option: Option, role: str, base: AttentionCase, probes: Probes) -> Offer:
    feature = "query_lengths" if role == "query_lengths" else option.name
    if role == "mask" and "bias" in attend.roles:  # a mask that goes in as a bias does not try this parameter
        binary = attend.conventions["float_mask"] == "binary" and not attend.limits.allow("bool_mask")
        boolean = "number_mask" if binary else "bool_mask"
        feature = "additive_mask" if attend.conventions["mask"] == "additive" else boolean
    # It owes the one form in which it took the option. Any other may be our own idea.
    taken = attend.adapt(base.but(**probes[feature])).features() if feature in probes else {}
    forms = {name for name in taken if name in PARTS or name.startswith(("mask", "bias_"))}
    if role == "causal":
        forms.add("non_causal")
    return Offer(attend.roles[role], feature, option.clause, frozenset(forms), option.certain)


def has_its_own_backward(attend: Attend, base: AttentionCase) -> bool:
    def uses_a_custom_function() -> bool:
        output = attend(case.inputs()).raw("output")
        return any(isinstance(node, BackwardCFunction) for node in graph_of(output))

    case = base.but(grad="q k v")
    is_torch = attend.conventions["framework"] == "torch"  # a bridge's backward pass is ours
    return is_torch and attempt(uses_a_custom_function, case).otherwise(False)
