"""The SigLIP loss (Algorithm 1 of arXiv 2303.15343): ask of each pair, match or not?"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SigLIPLoss(nn.Module):
    """(1/n) Σᵢⱼ softplus(−zᵢⱼ (t·cos(xᵢ, yⱼ) + b)), where z is +1 on the diagonal and −1 elsewhere."""

    # Nearly every pair is a mismatch, and a bias of -10 says so from the first step. From 0 and 0 the
    # quickest way down is to point the two towers apart, matches included.
    def __init__(self, log_temperature: float = math.log(10), bias: float = -10.0) -> None:
        super().__init__()
        self.log_temperature = nn.Parameter(torch.tensor(float(log_temperature)))  # keeps t positive
        self.bias = nn.Parameter(torch.tensor(float(bias)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the loss, in float32 or better, of embeddings (n, D) in which x[i] matches y[i]."""
        if x.ndim != 2 or x.shape != y.shape:
            raise ValueError(f"x and y must both be (n, D), not {tuple(x.shape)} and {tuple(y.shape)}")
        n = len(x)
        dtype = torch.promote_types(x.dtype, torch.float32)  # a sum of n² terms overflows float16

        cosines = F.normalize(x.to(dtype), dim=-1) @ F.normalize(y.to(dtype), dim=-1).T  # (n, n)
        logits = self.log_temperature.to(dtype).exp() * cosines + self.bias.to(dtype)
        matches = torch.eye(n, dtype=torch.bool, device=x.device)
        return -F.logsigmoid(logits.where(matches, -logits)).sum() / n
