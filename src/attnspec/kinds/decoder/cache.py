"""Feeds tokens through a model's KV cache, whether it returns one, fills one, or keeps its own."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.inside.copies import copy_of
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.signature import comparable, holds_tensors
from attnspec.kinds.decoder.subject import Decode


def decode_in_parts(
    model: Decode, case: DecoderCase, inputs: Inputs, edges: list[int]
) -> tuple[Tensor, Tensor]:
    """The logits from feeding the parts between `edges`, and the positions (B, L) that it gave them for."""
    # Even beside a cache of ours it may count its steps, and that must not reach the other laws.
    module, batch = copy_of(model.copy_in(case.dtype)), len(inputs.tokens)
    if model.writes_at_positions() and inputs.positions is None:
        inputs = inputs.but(positions=inputs.places())
    cache = open_cache(model, module, batch)
    parts, given = [], torch.zeros_like(inputs.is_real())
    for start, end in pairwise(edges):
        part = inputs[:, start:end]
        if part.positions is None and model.requires("positions"):
            part = part.but(positions=part.places() + start)
        caching = {"cache": cache, "use_cache": True, "start": start}
        is_masked = inputs.real is not None or model.requires("real")
        if is_masked and model.conventions["cached_mask"] == "whole":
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
    return model.opening.open(module, batch, max(model.limits.sizes["length"]), model.options.device)
