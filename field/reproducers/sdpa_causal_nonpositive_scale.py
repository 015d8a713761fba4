"""SDPA's default CPU backend: with is_causal and a scale that is zero or negative, the output is NaN."""

import torch
from torch.nn.functional import scaled_dot_product_attention

# With Q = K = 0 and V = I, the output is the weights, whatever the scale.
zeros, identity = torch.zeros(1, 1, 2, 2), torch.eye(2)[None, None]
weights = [scaled_dot_product_attention(zeros, zeros, identity, is_causal=True, scale=s) for s in (0.0, -1.0)]
torch.testing.assert_close(torch.cat(weights), torch.tensor([[1, 0], [0.5, 0.5]]).expand(2, 1, 2, 2))
