"""Functions whose source is copied into a decoder's scripts, after the shared ones that they use."""
# mypy: ignore-errors

import sys

import torch

from attnspec.inside.copies import copy_of
from attnspec.repro.prelude import gradients, tensors


def check_no_gradient(model, tokens, keywords, logits_at, seed, scales, hidden, watched):
    """Exit if the logits at `watched` send a gradient to the embeddings at `hidden`."""

    def gradient(scale):
        nudges, copied = [], copy_of(model)

        def nudge(_, given, output):
            if nudges or not any(ids.equal(tokens) for ids in tensors(given)):
                return output
            nudges.append(torch.zeros_like(output, requires_grad=True))
            return output + nudges[0]

        for part in copied.modules():
            if isinstance(part, torch.nn.Embedding):
                part.register_forward_hook(nudge)
        torch.manual_seed(seed)
        logits = tensors(copied(tokens, **keywords))[logits_at]
        flow = scale * torch.randn_like(logits) * watched[..., None]
        return gradients([logits], [flow], nudges)[0][hidden].double().nan_to_num(0, 0, 0) / scale

    first = gradient(1)
    # What rounding leaves of terms that cancel changes with the scale. A leak does not.
    if all((gradient(scale) - first).norm() < first.norm() / 2 for scale in scales):
        sys.exit(f"FAIL: the logits send a gradient of {first.abs().max():.2g} to hidden tokens")
