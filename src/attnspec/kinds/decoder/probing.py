"""Binds a language model: finds its vocabulary, its context, and how it takes each option."""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from attnspec.core.contract import Offer
from attnspec.core.errors import AuditError
from attnspec.core.options import Options, require_one_of
from attnspec.core.reasons import Reason, absent
from attnspec.core.trial import trial
from attnspec.infer.attempt import attempt, refusal, takes_no_call
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import names
from attnspec.inside.weights import awaits_a_call, enliven
from attnspec.kinds.decoder import family, pretrained
from attnspec.kinds.decoder.caching import find_cache
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.exercise import WholeModel
from attnspec.kinds.decoder.gradients import find_gradients, find_training
from attnspec.kinds.decoder.lengths import CAP, find_batches, find_lengths, misshapen, own_lengths
from attnspec.kinds.decoder.loss import find_loss
from attnspec.kinds.decoder.masks import (
    find_packing,
    find_padding,
    find_polarity,
    find_positions,
    offer_positions,
)
from attnspec.kinds.decoder.nearness import find_roles, free_parameters
from attnspec.kinds.decoder.signature import ROLES, TOKENS, table_sizes
from attnspec.kinds.decoder.sites import find_sites
from attnspec.kinds.decoder.subject import Decode
from attnspec.loading.targets import Pretrained

CONTRACT = "tokens (B, L) to logits (B, L, V), with V of 2 or more"


def resembles(thing: Any) -> bool:
    if not isinstance(thing, nn.Module):
        return isinstance(thing, Pretrained)
    first = next(iter(parameters_of(thing)), "")
    return first in (*TOKENS, *names("images")) or (bool(table_sizes(thing)) and embeds_its_input(thing))


def embeds_its_input(module: nn.Module) -> bool:
    """Attention modules hold tables too, for relative positions, but take no integers."""
    model = WholeModel(module, Options())
    return refusal(model, DecoderCase(dtype=model.dtypes[0], batch=1, length=2)) is None or (
        model.first_parameter not in ("x", "q", "query", "hidden_states")
    )


def unprobed(thing: Any, options: Options) -> Decode:
    # A port holds the original's weights, so neither is changed, unless both are built from configs.
    ported = options.against is not None and not all(
        isinstance(x, Pretrained) for x in (thing, options.against)
    )
    weights = options.settings.get("weights", "real" if ported else "random")
    require_one_of("weights", weights, Decode.choices["weights"])
    model = with_weights(thing, options, weights)
    if options.against is not None:
        shared = {
            name: value for name, value in options.settings.items() if name in ("remote_code", "length")
        }
        model.original = with_weights(
            options.against, replace(options, settings=shared, dtypes=model.dtypes), weights
        )
    return model


def with_weights(thing: Any, options: Options, weights: str) -> Decode:
    if isinstance(thing, Pretrained):
        thing = pretrained.build(thing.name, options, real=weights == "real")
    model = WholeModel(thing, options)
    model.conventions["weights"] = weights
    if awaits_a_call(model.module):
        refusal(model, DecoderCase(dtype=model.own_dtype, loss=True))
    if weights == "random":
        model.fill_unset()
        enliven(model.module, DecoderCase(seed=options.seed))
    return model


def probed(thing: Any, options: Options) -> Decode:
    probe(model := unprobed(thing, options))
    if model.original is None:
        model.limits.refuse("against", because=absent("no original was given with --against"))
        return model
    probe(model.original)
    model.offers.append(Offer("the original", "against", "decoder.against"))
    for feature in ("batches", "padding", "left_padding", "right_padding"):
        if not model.original.limits.allow(feature):
            model.limits.refuse("against", feature, because=absent(f"the original takes no {feature}"))
    return model


def probe(model: Decode) -> None:
    family.require_a_decoders_signature(model)
    with trial(DecoderCase(dtype=model.dtypes[0])), model.probing_limits():
        anchor, width = first_call(model)
        family.require_a_decoders_head(model, width)
        find_vocabulary(model, anchor, width)
        if model.requires("real"):  # every other probe must then say that all its tokens are real
            find_polarity(model, anchor.but(padding="right"))
        find_lengths(model, anchor)
        find_batches(model, anchor)
        case = model.adapt(anchor.but(batch=3 if model.limits.allow("batches") else 1, length=8))
        family.require_a_decoders_direction(model, model.adapt(case.but(length=16)))
        find_roles(model, case)
        find_positions(model, case.but(positions=True))
        find_padding(model, case)
        find_packing(model, case.but(packed=True))
        find_loss(model, case.but(loss=True))
        find_cache(model, case)
        offer_positions(model)
        find_training(model, case.but(training=True))
        find_gradients(model, case.but(gradients=True))
        find_sites(model, model.adapt(anchor.but(batch=min(2, case.batch), length=17, sites=True)))
    model.plain = frozenset(anchor.features())
    model.unexercised = [name for name in model.parameters if name not in model.roles.values()]
    if model.conventions["logits"] == "last" and not model.found_layers:
        model.caveats.append("it gives only its last logits, in which no leak from the future can show")


def anchors(model: Decode) -> Iterator[DecoderCase]:
    """The smallest case, and then those for a model that breaks on one sample or takes few lengths."""
    smallest = DecoderCase(dtype=model.dtypes[0])
    yield from (smallest, smallest.but(batch=2))
    lengths = sorted({8, 64, *own_lengths(model.module)})
    yield from (smallest.but(length=length) for length in lengths if 2 < length <= CAP)


def first_call(model: Decode) -> tuple[DecoderCase, int]:
    """The first case for which it gives logits, and their width. It keeps the conventions of that call."""
    conventions, reasons = model.conventions, list[Reason]()
    shapes = conventions.candidates("positions")[: None if model.requires("positions") else 1]
    masks = conventions.candidates("padding_mask")[: None if model.requires("real") else 1]
    for case, mask, shape, logits in product(anchors(model), masks, shapes, conventions.candidates("logits")):
        conventions.update(positions=shape, logits=logits)
        if model.requires("real"):
            conventions["padding_mask"] = mask
        outcome = attempt(partial(model.logits, case, model.inputs(case)), case)
        if outcome.value is not None:
            return case, outcome.value.shape[-1]
        if reason := misshapen(outcome.violation, case) if outcome.violation else outcome.refusal:
            reasons.append(reason)
    advice = f"Wrap it in a module that maps {CONTRACT}, or choose another kind with --as."
    if unknown := [name for name in free_parameters(model) if model.parameters[name] is REQUIRED]:
        advice = f"Give a real call with --example, or say what it needs with --set role.{unknown[0]}="
        advice += f"{'|'.join(ROLES)}."
    raise takes_no_call(model, reasons, advice)


def find_vocabulary(model: Decode, case: DecoderCase, width: int) -> None:
    # A head is often padded beyond the tokens that can be embedded.
    tables = sorted(table_sizes(model.module), key=lambda size: abs(size - width))
    size = tokens_taken(model, case, model.declared_size("vocabulary") or min([width, *tables[:1]]))
    # A model may treat its pad token as padding, mask or no mask.
    model.alphabet = torch.tensor([token for token in range(size) if token not in model.pad_ids])
    if len(model.alphabet) < 2:
        raise AuditError(
            f"The model must map {CONTRACT}. Wrap it in a module that does, or choose another kind with --as."
        )


def tokens_taken(model: Decode, case: DecoderCase, most: int) -> int:
    """A table need not be an `nn.Embedding`, and then only a refusal shows where it ends."""

    def refuses(token: int) -> bool:
        model.alphabet = torch.tensor([token])
        return refusal(model, case) is not None

    return bisect.bisect(range(most), False, key=refuses) if most and refuses(most - 1) else most
