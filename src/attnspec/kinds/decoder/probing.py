"""Binds a language model: finds its vocabulary, its context, and how it takes each option."""

import bisect
import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import AuditError, Misshapen, Rejected
from attnspec.core.options import Options, require_one_of
from attnspec.core.reasons import absent, by_api, by_fit, by_user
from attnspec.core.trial import trial
from attnspec.infer.attempt import refusal
from attnspec.infer.signatures import parameters_of
from attnspec.inside.weights import awaits_a_call, enliven
from attnspec.kinds.decoder import pretrained
from attnspec.kinds.decoder.cache import decode_in_parts, find_cache
from attnspec.kinds.decoder.cases import LENGTHS, DecoderCase
from attnspec.kinds.decoder.loss import find_loss
from attnspec.kinds.decoder.signature import TOKENS, declared
from attnspec.kinds.decoder.subject import Decode
from attnspec.loading.targets import Pretrained

CAP = 1030  # tokens
MOST_LOGITS = 2**22  # in one row, which lowers the cap for a large vocabulary
CAP_FOR_LAST_LOGITS = 33  # each position costs a call


def resembles(thing: Any) -> bool:
    if not isinstance(thing, nn.Module):
        return isinstance(thing, Pretrained)
    first = next(iter(parameters_of(thing)), "")
    return first in TOKENS or (bool(table_sizes(thing)) and embeds_its_input(thing))


def table_sizes(module: nn.Module) -> list[int]:
    return [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]


def embeds_its_input(module: nn.Module) -> bool:
    """Attention modules hold tables too, for relative positions, but take no integers."""
    model = Decode(module, Options())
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
    model = Decode(thing, options)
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
    if not model.original.limits.allow("padding"):
        model.limits.refuse("against", "padding", because=absent("the original takes no padding"))
    return model


def probe(model: Decode) -> None:
    anchor = DecoderCase(dtype=model.dtypes[0])
    with trial(anchor), model.probing_limits():
        find_vocabulary(model, anchor)
        find_lengths(model, anchor)
        case = model.adapt(
            anchor.but(batch=3 if refusal(model, anchor.but(batch=3)) is None else 1, length=8)
        )
        find_positions(model, case.but(positions=True))
        find_padding(model, case.but(padding="right"))
        find_packing(model, case.but(packed=True))
        find_loss(model, case.but(loss=True))
        find_cache(model, case.but(length=min(3, case.length)))
        if model.limits.allow("cache", "padding"):
            find_cached_mask(model, case.but(padding="left"))
    model.plain = frozenset(anchor.features())
    model.unexercised = [name for name in model.parameters if name not in model.roles.values()]


def distance(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> float:
    """Infinite if the model refuses either call, and just short of that for NaN."""
    with contextlib.suppress(Rejected, Misshapen):
        return float((first() - second()).abs().max().nan_to_num(nan=torch.finfo(torch.float64).max))
    return math.inf


def find_vocabulary(model: Decode, case: DecoderCase) -> None:
    reasons = []

    def width() -> int:
        try:
            return model.logits(case, model.inputs(case)).shape[-1]
        except (Misshapen, Rejected) as reason:
            reasons.append(str(reason))
            return 0

    model.conventions.detect("positions", lambda: not width())
    model.conventions.detect("logits", lambda: not width())
    # A head is often padded beyond the tokens that can be embedded.
    tables = sorted(table_sizes(model.module), key=lambda size: abs(size - width()))
    size = model.declared_size("vocabulary") or min([width(), *tables[:1]])
    size = tokens_taken(model, case, size)
    # A model may treat its pad token as padding, mask or no mask.
    model.alphabet = torch.tensor([token for token in range(size) if token not in model.pad_ids])
    if len(model.alphabet) < 2 or not width():
        seen = f", but it {reasons[0].removeprefix('it ').rstrip('.')}" if reasons else ""
        raise AuditError(
            f"The model must map tokens (B, L) to logits (B, L, V), with V of 2 or more{seen}. "
            "Wrap it in a module that does, or choose another kind with --as."
        )


def tokens_taken(model: Decode, case: DecoderCase, most: int) -> int:
    """A table need not be an `nn.Embedding`, and then only a refusal shows where it ends."""

    def refuses(token: int) -> bool:
        model.alphabet = torch.tensor([token])
        return refusal(model, case) is not None

    return bisect.bisect(range(most), False, key=refuses) if most and refuses(most - 1) else most


def find_lengths(model: Decode, case: DecoderCase) -> None:
    cap = CAP_FOR_LAST_LOGITS if model.conventions["logits"] == "last" else CAP
    cap = model.declared_size("length") or min(cap, max(MOST_LOGITS // len(model.alphabet), 70))
    longest = min([cap, *(int(size) for size in declared(model.module, "context_length") if size > 1)])
    if longest < 2:
        raise AuditError("length must be 2 or more, so that a token has a future.")

    def refuses(length: int) -> bool:
        return refusal(model, case.but(length=length)) is not None

    if refuses(longest):
        longest = max(2, bisect.bisect(range(1, longest), False, key=refuses))
    why = "the cap; raise it with --set length=N" if longest == cap else "its context limit"
    lengths = [*(length for length in LENGTHS if length < longest), longest]
    model.limits.restrict("length", lengths, by_user(why) if longest == cap else by_fit(why))
    model.notes.append(f"audited up to {longest} tokens, which is {why}")


def find_positions(model: Decode, case: DecoderCase) -> None:
    if "positions" not in model.roles:
        model.conventions.pop("positions")
        model.limits.refuse("positions", because=absent("it takes no positions"))
        return
    model.conventions.detect("positions", lambda: refusal(model, case) is not None)
    if reason := refusal(model, case):
        model.limits.refuse("positions", because=reason)
        del model.roles["positions"]


def find_padding(model: Decode, case: DecoderCase) -> None:
    """The names that transformers and torch use are held to their polarity."""
    name, inputs, conventions = model.roles.get("real"), model.inputs(case), model.conventions
    if name is None:
        model.limits.refuse("padding", because=absent("it takes no padding mask"))
        return
    if "padding_mask" not in conventions.pinned_by and name.endswith("key_padding_mask"):
        conventions.pin("padding_mask", "block", by_api("torch's signature"))

    def misfit() -> float:
        if name == "attention_mask" and conventions["padding_mask"] == "block":
            return math.inf
        masked, real = inputs.but(real=torch.ones_like(inputs.is_real())), inputs.is_real()
        if model.requires("real"):  # then only a blind spot shows which tokens it takes for padding
            masked = model.rewritten(case, inputs.but(real=real.flip(1)), ~real.flip(1))
            plain, real = inputs.but(real=real.flip(1)), real.flip(1)
        else:
            plain = inputs.but(real=None)
        return distance(lambda: model.logits(case, masked)[real], lambda: model.logits(case, plain)[real])

    conventions.detect("padding_mask", misfit)
    if reason := refusal(model, case):
        model.limits.refuse("padding", because=reason)


def find_packing(model: Decode, case: DecoderCase) -> None:
    """Positions that restart ask for packing only in a model that is seen, or said, to read them so."""
    inputs, conventions = model.inputs(case), model.conventions
    assert inputs.documents is not None
    later = inputs.documents > 1
    if "documents" in model.roles:
        conventions.setdefault("packing", "document_ids")
        offered = refusal(model, case) is None
    else:
        others = model.rewritten(case, inputs, ~later)
        moved = distance(lambda: model.logits(case, inputs)[later], lambda: model.logits(case, others)[later])
        offered = "positions" in model.roles and moved < math.inf
        offered = offered and (
            "packing" in conventions.pinned_by or moved <= float(model.noise(case, inputs))
        )
        if offered:
            conventions["packing"] = "position_ids"
    if not offered:
        model.limits.refuse(
            "packing", because=absent("it takes no document ids, and reads none from its positions")
        )
    elif "positions" not in model.roles:
        alone = inputs[:1, later[0]]
        moved = distance(lambda: model.logits(case, inputs)[:1, later[0]], lambda: model.logits(case, alone))
        restarts = moved <= float(model.noise(case, inputs))
        conventions.setdefault("packed_positions", "restart" if restarts else "continue")


def find_cached_mask(model: Decode, case: DecoderCase) -> None:
    inputs, edges = model.inputs(case), [0, *range(case.length // 2, case.length + 1)]

    def last_step() -> Tensor:
        return decode_in_parts(model, case, inputs, edges)[0][:, -1]

    def misfit() -> float:
        return distance(last_step, lambda: model.logits(case, inputs)[:, -1])

    with model.conventions.supposing(cached_mask="whole"):
        takes_whole = misfit() < math.inf  # a mask of one new token would broadcast, so this comes first
    model.conventions.setdefault("cached_mask", "whole" if takes_whole else "new")
    if misfit() == math.inf:
        model.limits.refuse("cache", "padding", because=by_fit("it raises on a padding mask beside a cache"))
