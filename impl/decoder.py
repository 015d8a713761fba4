"""The smallest whole language model: one causal head and one feed-forward layer, with no norms or biases."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import attention


class Decoder(nn.Module):
    """Predict each next token from the tokens up to it."""

    def __init__(
        self,
        vocab_size: int = 23,
        context: int = 32,
        width: int = 16,
        key_width: int = 8,
        hidden_width: int = 48,
    ) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.context = context
        self.token_embedding = nn.Embedding(vocab_size, width)
        self.position_embedding = nn.Embedding(context, width)
        self.q_proj = nn.Linear(width, key_width, bias=False)
        self.k_proj = nn.Linear(width, key_width, bias=False)
        self.v_proj = nn.Linear(width, width, bias=False)  # full width, so it needs no output projection
        self.up = nn.Linear(width, hidden_width, bias=False)
        self.down = nn.Linear(hidden_width, width, bias=False)
        self.head = nn.Linear(width, vocab_size, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Map tokens (..., L) to logits (..., L, V), and with targets (..., L) to the mean loss as well.

        The targets are already shifted: targets[i] is the token that should follow tokens[i].
        """
        length = tokens.size(-1)
        if length > self.context:
            raise ValueError(f"{length} tokens do not fit in a context of {self.context}")
        positions = torch.arange(length, device=tokens.device)

        x = self.token_embedding(tokens) + self.position_embedding(positions)  # (..., L, E)
        x = x + attention(self.q_proj(x), self.k_proj(x), self.v_proj(x), causal=True)
        x = x + self.down(F.relu(self.up(x)))
        logits: Tensor = self.head(x)

        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.flatten(end_dim=-2), targets.flatten())
