"""What an attention function promises: by its names, by its attributes, and by the API that it copies."""

from attnspec.core.reasons import by_api, by_declaration, by_user
from attnspec.infer.declarations import agreed, declarations, named_as
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.attention.apis import APIS, agreed_pins
from attnspec.kinds.attention.subject import Attend


def pin_parameters(attend: Attend) -> None:
    """A name such as `keep_mask` says more than the API around it, so these pins come first."""
    roles, conventions = attend.roles, attend.conventions
    for role in ("mask", "padding"):
        words = set(words_of(roles.get(role, "")))
        for polarity, telling in {"keep": names("keeps_word"), "block": names("blocks_word")}.items():
            if words & set(telling) and not words & {"not", "non", "no"}:
                conventions.pin(role, polarity, by_declaration(f"its parameter {roles[role]}"))
    if roles.get("window") in names("keys_in_window"):
        conventions.pin("window_edge", "exclusive", by_declaration(f"its parameter {roles['window']}"))


def pin_apis(attend: Attend) -> None:
    apis, like, conventions = attend.signature.apis, attend.options.like, attend.conventions
    source = by_api(f"--like {like}" if like else f"the signature of {' or '.join(apis)}")
    pins = agreed_pins(apis)
    if {"query_starts", "heads"} & attend.roles.keys():
        # The same APIs pack their tokens, or merge their heads, in their other entry points.
        pins = {name: value for name, value in pins.items() if not name.endswith("layout")}
    if "layout" in pins and conventions.get("layout", pins["layout"]) != pins["layout"]:
        conventions.pin("output_layout", conventions["layout"], by_user("--set layout"))
    for name, value in pins.items():
        conventions.pin(name, value, source)
    for api in apis if len(apis) == 1 else ():
        for (first, second), why in APIS[api].unspecified.items():
            if first in attend.roles:
                shares_the_mask = second == "mask" and "bias" not in attend.roles
                for feature in (second, "bias") if shares_the_mask else (second,):
                    attend.limits.refuse(first, feature, because=by_api(f"in {api}, {why}"))
    if attend.roles.get("key_lengths") == "nonpad_kv_seqlen" and conventions["causal"] == "top_left":
        for rule in ("causal", "window"):
            because = by_api("it has ONNX's lengths, which move the corner")
            attend.limits.refuse("lengths", rule, because=because)


def pin_causality(attend: Attend, *, has_unknown_flag: bool) -> None:
    """With a flag, the caller decides. With a mask, the name may only say what that mask is for."""
    if "causal" in attend.roles:
        return
    if flag := agreed(list(declarations(attend.function, names("held_causal"), (bool,)))):
        attend.conventions.pin("causality", "always" if flag.value else "optional", flag.reason)
    signature = attend.signature
    may_take_a_mask = {"mask", "bias"} & attend.roles.keys() or signature.open_ended or not signature.readable
    if not (may_take_a_mask or has_unknown_flag) and (name := named_as(attend.function, "causal")):
        attend.conventions.pin("causality", "always", name)
