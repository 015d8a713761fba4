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

    def forward(
        self,
        tokens: Tensor,
        targets: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: list[Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Map tokens (..., L) to logits (..., L, V), and with targets (..., L) to the mean loss as well.

        The targets are already shifted: targets[i] is the token that should follow tokens[i], or -100.
        `attention_mask` (..., S) is 0 at padding, and covers the cached tokens and then the new ones.
        `cache` starts as an empty list, and each call leaves in it the keys and values so far.
        """
        past = cache[0].size(-2) if cache else 0
        length = past + tokens.size(-1)  # S
        if length > self.context:
            raise ValueError(f"{length} tokens do not fit in a context of {self.context}")
        slots = torch.arange(length, device=tokens.device)
        real = slots >= 0 if attention_mask is None else attention_mask.bool()
        positions = (real.cumsum(-1) - 1).clamp(min=0)[..., past:]  # padding takes up no position
        visible = (slots <= slots[past:, None]) & real[..., None, :]  # (..., L, S)

        x = self.token_embedding(tokens) + self.position_embedding(positions)  # (..., L, E)
        k, v = self.k_proj(x), self.v_proj(x)
        if cache:
            k, v = torch.cat([cache[0], k], dim=-2), torch.cat([cache[1], v], dim=-2)
        if cache is not None:
            cache[:] = k, v
        x = x + attention(self.q_proj(x), k, v, visible)
        x = x + self.down(F.relu(self.up(x)))
        logits: Tensor = self.head(x)

        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.flatten(end_dim=-2), targets.flatten())
