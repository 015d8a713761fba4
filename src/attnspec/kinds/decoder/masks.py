"""Finds how a model takes its positions, its padding mask and its documents."""

import math

import torch

from attnspec.core.contract import Offer
from attnspec.core.reasons import Reason, Source, absent, by_declaration
from attnspec.infer.attempt import attempt, nearest, refusal
from attnspec.infer.declarations import declarations, name_of
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.lengths import obstacle
from attnspec.kinds.decoder.nearness import distance
from attnspec.kinds.decoder.subject import Decode


def refusals(model: Decode, case: DecoderCase, convention: str) -> dict[str, Reason | None]:
    """The outcome of the case under each candidate of the convention."""
    outcomes = {}
    for value in model.conventions.candidates(convention):
        with model.conventions.supposing(**{convention: value}):
            outcomes[value] = obstacle(model, case)
    return outcomes


def settle(model: Decode, case: DecoderCase, convention: str) -> Reason | None:
    """Keep the first candidate that it takes. If it takes none, keep the nearest and return its refusal."""
    outcomes = refusals(model, case, convention)
    reason = nearest(filter(None, outcomes.values())) if all(outcomes.values()) else None
    model.conventions[convention] = next(value for value, outcome in outcomes.items() if outcome is reason)
    return reason


def find_positions(model: Decode, case: DecoderCase) -> None:
    if "positions" not in model.roles:
        model.conventions.pop("positions", None)
        model.limits.refuse("positions", because=absent("it takes no positions"))
    elif reason := settle(model, case, "positions"):
        model.limits.refuse("positions", because=reason)
        if reason.source is Source.USER:  # they may be how it expects to be told where a padded row starts
            model.limits.refuse("left_padding", because=reason)


def offer_positions(model: Decode) -> None:
    """Once the cache is known, because some models take positions only to write to it."""
    if name := model.roles.get("positions"):
        if model.writes_at_positions() and not model.limits.allow("positions"):
            model.offers.append(Offer(name, "cache", "decoder.cache"))
        else:
            is_known = name == "position_ids" and model.is_like_transformers()
            model.offers.append(Offer(name, "positions", "decoder.positions", certain=is_known))


def part_for_positions(model: Decode) -> Reason | None:
    """A layer or table whose name says that it encodes positions. ALiBi goes by the order of the keys."""
    module = model.module
    if any(flag.value for flag in declarations(module, ["alibi"], (bool,))):
        return None
    parts = [(path, name_of(part)) for path, part in module.named_modules() if path]
    parts += [(path, "") for path, _ in (*module.named_buffers(), *module.named_parameters())]
    for path, kind in parts:
        if not set(words_of(f"{path} {kind}")).isdisjoint(names("position_word")):
            return by_declaration(f"its part {path}")
    return None


def find_padding(model: Decode, case: DecoderCase) -> None:
    if (name := model.roles.get("real")) is None:
        model.limits.refuse("padding", because=absent("it takes no padding mask"))
        return
    # Any other name may stand for a mask over pairs of tokens.
    is_known = name in names("pad_tokens") or (name == "attention_mask" and model.is_like_transformers())
    model.offers.append(Offer(name, "padding", "decoder.padding", certain=is_known))
    if not model.limits.allow("padding"):
        return
    sides = {f"{side}_padding": case.but(padding=side) for side in ("right", "left")}
    reasons = [settle(model, padded, "padding_mask") for padded in sides.values()]
    if all(reasons) and (reason := settle(model, sides["right_padding"], "padding_mask")):
        model.limits.refuse("padding", because=reason)
        return
    find_polarity(model, case.but(padding="right" if reasons[0] is None else "left"))
    for feature, padded in sides.items():
        model.offers.append(Offer(f"{name}, padded on the {padded.padding},", feature, "decoder.padding"))
        if reason := refusal(model, padded):
            model.limits.refuse(feature, because=reason)


def find_polarity(model: Decode, case: DecoderCase) -> None:
    inputs, conventions, name = model.inputs(case), model.conventions, model.roles["real"]
    means_real = name in names("real_tokens") and conventions.heed_names

    def misfit() -> float:
        if means_real and conventions["padding_mask"] == "block":
            return math.inf
        masked, real = inputs.but(real=torch.ones_like(inputs.is_real())), inputs.is_real()
        if model.requires("real"):  # then only a blind spot shows which tokens it takes for padding
            real = real.flip(1) if case.padding == "right" else real
            plain = inputs.but(real=real)
            masked = model.rewritten(case, plain, ~real)
        else:
            plain = inputs.but(real=None)
        return distance(lambda: model.logits(case, masked)[real], lambda: model.logits(case, plain)[real])

    conventions.detect("padding_mask", misfit)
    if means_real:
        conventions.pin("padding_mask", conventions["padding_mask"], by_declaration(f"its parameter {name}"))


def find_packing(model: Decode, case: DecoderCase) -> None:
    """Positions that restart ask for packing only in a model that is seen, or said, to read them so."""
    inputs, conventions = model.inputs(case), model.conventions
    assert inputs.documents is not None
    later, noise = inputs.documents > 1, attempt(lambda: float(model.noise(case, inputs))).otherwise(0.0)
    if name := model.roles.get("documents"):
        conventions.setdefault("packing", "document_ids")
    elif model.limits.allow("positions"):
        others = model.rewritten(case, inputs, ~later)
        moved = distance(lambda: model.logits(case, inputs)[later], lambda: model.logits(case, others)[later])
        if "packing" in conventions.pinned_by or moved <= noise:
            conventions["packing"], name = "position_ids", "packing by its positions"
    if name is None:
        unpacked = absent("it takes no document ids, and reads none from its positions")
        model.limits.refuse("packing", because=unpacked)
        return
    model.offers.append(Offer(name, "packing", "decoder.packing"))
    if reason := refusal(model, case):
        model.limits.refuse("packing", because=reason)
    elif not model.limits.allow("positions"):
        alone = inputs[:1, later[0]]
        moved = distance(lambda: model.logits(case, inputs)[:1, later[0]], lambda: model.logits(case, alone))
        conventions.setdefault("packed_positions", "restart" if moved <= noise else "continue")
