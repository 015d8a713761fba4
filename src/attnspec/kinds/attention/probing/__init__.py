"""Binds an attention function: finds a call that it takes, then its limits and its conventions."""

from typing import Any

from attnspec.core.options import Options
from attnspec.core.reasons import by_api
from attnspec.inside.modules import evaluating_copy
from attnspec.kinds.attention.apis import agreed_pins
from attnspec.kinds.attention.probing import conventions, limits
from attnspec.kinds.attention.probing.anchor import find_anchor
from attnspec.kinds.attention.probing.masks import detect_masks
from attnspec.kinds.attention.probing.roles import guess_roles
from attnspec.kinds.attention.signature import resembles as resembles
from attnspec.kinds.attention.subject import Attend


def unprobed(function: Any, options: Options) -> Attend:
    return Attend(evaluating_copy(function, options.device), options)


def probed(function: Any, options: Options) -> Attend:
    attend = unprobed(function, options)
    signature = attend.signature
    source = by_api(
        f"--like {options.like}" if options.like else f"the signature of {' or '.join(signature.apis)}"
    )
    for name, value in agreed_pins(signature.apis).items():
        # The same APIs pack their tokens, or merge their heads, in their other entry points.
        other_entry_point = name.endswith("layout") and {"query_starts", "heads"} & signature.roles.keys()
        if name not in attend.conventions.pinned_by and not other_entry_point:
            attend.conventions.pin(name, value, source)
    if (
        signature.roles.get("key_lengths") == "nonpad_kv_seqlen"
        and attend.conventions["causal"] == "top_left"
    ):
        for rule in ("causal", "window"):
            attend.limits.refuse(
                "lengths", rule, because=by_api("it has ONNX's lengths, which move the corner")
            )
    limits.declare(attend)
    anchor = find_anchor(attend)
    anchor = limits.learn_own_width(attend, anchor)
    guess_roles(attend, anchor)
    limits.learn_shapes(attend, anchor)
    anchor = detect_masks(attend, anchor)
    anchor = conventions.detect_always_causal(attend, anchor)
    probes = limits.learn_options(attend, anchor)
    conventions.detect(attend, anchor, probes)
    limits.learn_fewer_axes(attend, anchor, probes)
    attend.plain, attend.unexercised = frozenset(anchor.features()), signature.unbound
    return attend
