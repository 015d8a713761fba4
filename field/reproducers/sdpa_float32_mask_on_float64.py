"""SDPA's default CPU backend: a float32 mask on float64 inputs is misread, unless there are very few keys."""

import torch
from torch.nn.functional import scaled_dot_product_attention

# With Q = K = 0 and V = I, the output is the softmax of the mask.
zeros, identity = torch.zeros(1, 1, 32, 32).double(), torch.eye(32).double()[None, None]
mask = torch.full((32, 32), -torch.inf, dtype=torch.float32).triu(1)
weights = scaled_dot_product_attention(zeros, zeros, identity, attn_mask=mask)
torch.testing.assert_close(weights[0, 0], mask.double().softmax(-1))
