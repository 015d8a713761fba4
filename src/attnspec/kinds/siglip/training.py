"""A short run that trains two linear towers with the subject; `spec/siglip.md` gives the recipe."""

import torch
from torch import Tensor
from torch.nn import functional as F

from attnspec.core.errors import Violation
from attnspec.kinds.siglip.cases import SCALARS, Batch, SiglipCase
from attnspec.kinds.siglip.subject import Loss

FEATURES, NOISE, STEPS, RATE, FRESH_PAIRS = 16, 0.1, 100, 1e-2, 200
ALIGNED = 1 / 4  # the recall that counts as having learnt


class DoesNotLearn(Violation):
    """Training fails from the module's own start, and succeeds from the paper's."""


def recall_after_training(loss: Loss, case: SiglipCase, start: dict[str, float]) -> float:
    """Recall@1 on fresh pairs. `start` holds the two scalars in the subject's conventions."""
    generator = case.generator("training")
    towers = torch.randn(2, FEATURES, case.width, generator=generator) / FEATURES**0.5
    offsets = torch.randn(2, 1, case.width, generator=generator) / FEATURES**0.5
    scalars = torch.tensor([start[name] for name in SCALARS])
    weights = [weight.requires_grad_() for weight in (towers, offsets, scalars)]

    def embed(n: int) -> Tensor:
        drawn = torch.randn(3, n, FEATURES, generator=generator)
        views = drawn[0] + NOISE * drawn[1:]
        return torch.baddbmm(offsets, views, towers)

    with torch.enable_grad():
        optimizer = torch.optim.Adam(weights, lr=RATE)
        for _ in range(STEPS):
            x, y = embed(case.n)
            if loss.conventions["normalisation"] == "caller":
                x, y = F.normalize(x, dim=-1), F.normalize(y, dim=-1)
            inputs = vars(Batch(x, y, *scalars))
            result = loss(Batch(*(value.detach() for value in inputs.values())), loss.learnable)
            gradients = result.gradients()
            optimizer.zero_grad()
            torch.autograd.backward([inputs[name] for name in gradients], list(gradients.values()))
            optimizer.step()
    x, y = F.normalize(embed(FRESH_PAIRS), dim=-1)
    return float(((x @ y.T).argmax(-1) == torch.arange(FRESH_PAIRS)).double().mean())
