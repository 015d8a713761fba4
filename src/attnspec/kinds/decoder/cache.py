"""Feeds tokens through a model's KV cache, whether it returns one, fills one, or keeps its own."""

import contextlib
import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import Misshapen, Rejected
from attnspec.core.reasons import absent, gap
from attnspec.core.trial import monitor, subject_code
from attnspec.infer.vocabulary import names
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import weights_of
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.opening import Opening, by_classes, by_containers, by_methods, depth_of
from attnspec.kinds.decoder.signature import holds_tensors
from attnspec.kinds.decoder.subject import Decode, comparable


def decode_in_parts(
    model: Decode, case: DecoderCase, inputs: Inputs, edges: list[int]
) -> tuple[Tensor, Tensor]:
    """The logits from feeding the parts between `edges`, and the positions (B, L) that it gave them for."""
    module, batch = model.copy_in(case.dtype), len(inputs.tokens)
    internal = "cache" not in model.roles
    if internal:
        module = copy_of(module)  # what it remembers must not reach the other laws
        if "start" not in model.roles:
            inputs = inputs if inputs.positions is not None else inputs.but(positions=inputs.places())
    cache = open_cache(model, module, batch)
    parts, given = [], torch.zeros_like(inputs.is_real())
    for start, end in pairwise(edges):
        part = inputs[:, start:end]
        if part.positions is None and model.requires("positions"):
            part = part.but(positions=part.places() + start)
        caching = {"cache": cache, "use_cache": True, "start": start}
        if (inputs.real is not None or model.requires("real")) and model.conventions[
            "cached_mask"
        ] == "whole":
            caching["real"] = inputs.is_real()[:, :end]
        result = model.call(case, part, module, **caching)
        logits = comparable(result.logits(batch, end - start, or_last=True))
        given[:, end - logits.shape[1] : end] = True
        parts.append(logits.expand(-1, end - start, -1))
        returned = result.cache()
        # Beside a cache that is filled in place, a result of another type is something else.
        if returned is not None and (type(returned) is type(cache) or not holds_tensors(cache)):
            cache = returned
    return torch.cat(parts, 1), given & inputs.is_real()


def open_cache(model: Decode, module: nn.Module, batch: int) -> Any:
    """Ready the module, and return the empty cache to pass to it."""
    opening = model.opening
    if opening.way == "literal":
        return copy.deepcopy(opening.empty)
    weight = next(iter(weights_of(module).values()), torch.empty(0, device=model.options.device))
    values = {
        "batch": batch,
        "layers": depth_of(module),
        "dtype": weight.dtype,
        "device": weight.device,
        "length": max(model.limits.sizes["length"]),
        "config": next((getattr(module, name) for name in names("config") if hasattr(module, name)), None),
        "model": module,
    }
    function, arguments = opening.function(module), {name: values[key] for name, key in opening.arguments}
    with subject_code():
        if opening.per_layer:
            return [monitor.get().make(function, arguments) for _ in range(depth_of(module))]
        return monitor.get().make(function, arguments)


def openings(model: Decode) -> Iterator[Opening]:
    """Those that the model offers come first."""
    yield from by_methods(model.module)
    yield Opening()
    if "cache" in model.roles:
        yield from by_classes(model.module)
        yield from by_containers(model.module)


def find_cache(model: Decode, case: DecoderCase) -> None:
    """Keep the first way in which a step remembers the tokens before it, rightly or not."""
    inputs = model.inputs(case)
    others = model.rewritten(case, inputs, inputs.places() < case.length - 1)
    edges, forgetful = list(range(case.length + 1)), None
    takes_one = model.roles.keys() & {"cache", "use_cache", "start", "positions"}
    for opening in openings(model) if takes_one else ():
        model.opening = opening
        with contextlib.suppress(Rejected, Misshapen):
            first, second = (decode_in_parts(model, case, x, edges)[0][:, -1] for x in (inputs, others))
            if not first.equal(second):
                is_inside = "cache" not in model.roles and opening.way == "literal"
                model.notes.append(f"its cache {'is kept inside' if is_inside else opening}")
                return
            module = copy_of(model.copy_in(case.dtype))
            cache = open_cache(model, module, case.batch)
            result = model.call(case, inputs, module, cache=cache, use_cache=True)
            if "cache" in model.roles and (holds_tensors(result.cache()) or holds_tensors(cache)):
                forgetful = forgetful or model.opening
    if forgetful:  # it writes a cache and never reads it, which is for the law to report
        model.opening = forgetful
    else:
        unknown = gap("no way was found to start its cache; give it a method new_cache()")
        model.limits.refuse(
            "cache", because=unknown if "cache" in model.roles else absent("it takes no cache")
        )
