"""Feeds tokens through a model's KV cache, whether it returns one, fills one, or keeps its own."""

import contextlib
import copy
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.errors import Misshapen, Rejected
from attnspec.core.reasons import absent, gap
from attnspec.core.trial import subject_code
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import weights_of
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.signature import holds_tensors
from attnspec.kinds.decoder.subject import Decode, Opener, comparable

OPENING = re.compile(
    r"(new|init|initial|make|create|empty|build|alloc|allocate|setup|reset|clear)_\w*(cache|state|kv)s?|reset"
)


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
    opener = dict(openers(model))[model.opening]
    with subject_code():
        return opener(module, batch)


def openers(model: Decode) -> Iterator[tuple[str, Opener]]:
    """Ways to start a cache, each with its description. Those that the model offers come first."""
    module = model.module
    layers = max((len(part) for part in module.children() if isinstance(part, nn.ModuleList)), default=0)
    stacks = (len(part) for part in module.modules() if isinstance(part, nn.ModuleList))
    layers = layers or next(stacks, 1)

    def filled(function: Callable[..., Any], module: nn.Module, batch: int) -> Any:
        weight = next(iter(weights_of(module).values()), torch.empty(0, device=model.options.device))
        guesses = {"batch|^b$|bsz|^bs$": batch, "layer|depth": layers, "dtype": weight.dtype}
        guesses |= {"device": weight.device, "len|seq|size|capacity": max(model.limits.sizes["length"])}
        guesses |= {"config|cfg": getattr(module, "config", getattr(module, "cfg", None)), "model": module}
        arguments: dict[str, Any] = {}
        for name, default in parameters_of(function).items():
            for pattern, value in guesses.items():
                if re.search(pattern, name.lower()) and (default is REQUIRED or "batch" in name):
                    arguments.setdefault(name, value)
        return function(**arguments)

    def by_method(name: str, module: nn.Module, batch: int) -> Any:
        return filled(getattr(module, name), module, batch)

    for name in filter(OPENING.fullmatch, dir(type(module))):
        yield f"starts with {name}()", partial(by_method, name)
    yield "starts as None" if "cache" in model.roles else "is kept inside", lambda module, batch: None
    if "cache" in model.roles:
        for name, kind in vars(sys.modules.get(type(module).__module__, object)).items():
            if inspect.isclass(kind) and "cache" in name.lower() and not issubclass(kind, type(module)):
                one = partial(filled, kind)
                yield f"starts as {name}()", one
                yield f"starts as a {name}() a layer", partial(repeated, one, layers)
        empties: list[Any] = [[], {}, [None] * layers]
        empties += [[container() for _ in range(layers)] for container in (dict, list)]
        for empty in empties:
            yield f"starts as {empty}", partial(afresh, empty)


def afresh(empty: Any, module: nn.Module, batch: int) -> Any:
    return copy.deepcopy(empty)


def repeated(opener: Opener, layers: int, module: nn.Module, batch: int) -> list[Any]:
    return [opener(module, batch) for _ in range(layers)]


def find_cache(model: Decode, case: DecoderCase) -> None:
    """Keep the first way in which a step remembers the tokens before it, rightly or not."""
    inputs = model.inputs(case)
    others = model.rewritten(case, inputs, inputs.places() < case.length - 1)
    edges, forgetful = list(range(case.length + 1)), None
    takes_one = model.roles.keys() & {"cache", "use_cache", "start", "positions"}
    for description, _ in openers(model) if takes_one else ():
        model.opening = description
        with contextlib.suppress(Rejected, Misshapen):
            first, second = (decode_in_parts(model, case, x, edges)[0][:, -1] for x in (inputs, others))
            if not first.equal(second):
                model.notes.append(f"its cache {description}")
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
