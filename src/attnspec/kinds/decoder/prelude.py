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


def check_slope(model, tokens, keywords, output_at, seed, upstream, step, seeds, allowed):
    """Exit unless the gradients give the slope along the direction that `seeds` draw for the weights."""

    def output_of(copied):
        torch.manual_seed(seed)
        result = copied(tokens, **keywords)
        kept = [vars(copied).get(name) for name in ("loss", "last_loss")]
        return tensors([result, kept])[output_at].reshape(upstream.shape)

    def move(name):
        weight = model.get_parameter(name).detach().cpu().float()
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seeds[name]))
        return weight.square().mean().sqrt() * noise

    @torch.no_grad()
    def value_at(distance):
        copied = copy_of(model)
        for name in seeds:
            weight = copied.get_parameter(name)
            weight.add_((distance * move(name)).to(weight))
        return (output_of(copied).cpu().double() * upstream)[upstream != 0].sum()

    output = output_of(copied := copy_of(model))
    if not output.requires_grad:
        sys.exit("FAIL: the result requires no gradient")
    found = gradients([output], [upstream.to(output)], [copied.get_parameter(name) for name in seeds])
    found = [gradient.to_dense().cpu().double() for gradient in found]
    if not all(gradient.isfinite().all() for gradient in found) or not any(map(torch.any, found)):
        sys.exit("FAIL: a gradient is not finite, or all of them are zero")
    claimed = sum((gradient * move(name)).sum() for name, gradient in zip(seeds, found, strict=True))
    measured = (value_at(step) - value_at(-step)) / (2 * step)
    if abs(claimed - measured) > allowed:
        sys.exit(
            f"FAIL: the slope by its gradients is {claimed:.6g}; expected {measured:.6g} ± {allowed:.2g}"
        )
