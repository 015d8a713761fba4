"""Align two linear towers with the SigLIP loss. Run it with `python -m attnspec.impl.train`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .siglip import SigLIPLoss


class DualEncoder(nn.Module):
    """Two towers that share no weights, and so must learn to agree."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.image_tower = nn.Linear(features, width)
        self.text_tower = nn.Linear(features, width)

    def forward(self, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        return self.image_tower(images), self.text_tower(texts)


def synthetic_pairs(n: int, features: int, noise: float = 0.1) -> tuple[Tensor, Tensor]:
    """Draw n random things and return two noisy views of each, both (n, features)."""
    things = torch.randn(n, features)
    return things + noise * torch.randn_like(things), things + noise * torch.randn_like(things)


def recall_at_1(x: Tensor, y: Tensor) -> float:
    """The share of the rows of x whose nearest row of y, by cosine, is their own match."""
    nearest = (F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).T).argmax(dim=-1)
    return (nearest == torch.arange(len(x))).double().mean().item()


def train(steps: int = 150, batch: int = 64, features: int = 32, width: int = 24, seed: int = 0) -> float:
    """Train from scratch and return recall@1 on 500 fresh pairs: a falling loss alone proves nothing."""
    with torch.random.fork_rng(devices=[]):  # leave the caller's random state as it was
        torch.default_generator.manual_seed(seed)
        model, loss = DualEncoder(features, width), SigLIPLoss()
        optimizer = torch.optim.Adam([*model.parameters(), *loss.parameters()], lr=1e-2)
        for _ in range(steps):
            optimizer.zero_grad()
            loss(*model(*synthetic_pairs(batch, features))).backward()
            optimizer.step()
        return recall_at_1(*model(*synthetic_pairs(500, features)))


if __name__ == "__main__":
    print(f"recall@1 on fresh pairs: {train(steps=0):.3f} untrained, {train():.3f} trained")
