"""Binds an attention function: finds a call that it takes, then its limits and its conventions."""

from typing import Any

from attnspec.core.options import Options
from attnspec.inside.modules import evaluating_copy
from attnspec.kinds.attention.probing import conventions, declared, domain, families, sizes
from attnspec.kinds.attention.probing.anchor import find_anchor, levelled
from attnspec.kinds.attention.probing.extras import locate_extras
from attnspec.kinds.attention.probing.masks import detect_masks
from attnspec.kinds.attention.probing.offers import record_offers
from attnspec.kinds.attention.probing.roles import guess_roles, has_unknown_flag
from attnspec.kinds.attention.probing.scale import keep_to_own_width
from attnspec.kinds.attention.signature import has_three_tensors
from attnspec.kinds.attention.subject import Attend


def resembles(thing: Any) -> bool:
    """Another framework's module comes here to be told what it is."""
    return families.foreign_framework(thing) is not None or has_three_tensors(thing)


def unprobed(function: Any, options: Options) -> Attend:
    families.turn_away_foreign_modules(function)
    return Attend(evaluating_copy(function, options.device), options)


def probed(function: Any, options: Options) -> Attend:
    attend = unprobed(function, options)
    declared.pin_parameters(attend)
    declared.pin_apis(attend)
    sizes.declare(attend)
    anchor = keep_to_own_width(attend, find_anchor(attend))
    families.turn_away_other_functions(attend, anchor)
    guess_roles(attend, anchor)
    declared.pin_parameters(attend)  # those that have just got a role
    declared.pin_causality(attend, has_unknown_flag=has_unknown_flag(attend, anchor))
    sizes.learn(attend, anchor)
    anchor = detect_masks(attend, anchor)
    anchor = conventions.detect_always_causal(attend, anchor)
    locate_extras(attend, anchor)
    # Options are tried on equal lengths, so that "causal needs L = S" is not mistaken for "no causal".
    base = levelled(attend, anchor)
    probes = domain.learn(attend, base)
    conventions.detect(attend, base, probes)
    sizes.learn_fewer_axes(attend, anchor, probes)
    record_offers(attend, base, probes)
    return attend
