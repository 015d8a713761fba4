"""SDPA's default CPU backend: under a mask of -1e9 on a whole row, the backward pass uses weights of 1 where
the forward pass used 1/S."""

import torch
from torch.nn.functional import scaled_dot_product_attention

# With V = I, the output is the weights, and the gradient of its sum is each key's weight.
q, k, v = torch.zeros(1, 1, 1, 8), torch.zeros(1, 1, 8, 8), torch.eye(8)[None, None].requires_grad_()
weights = scaled_dot_product_attention(q, k, v, attn_mask=torch.full((1, 8), -1e9))
weights.sum().backward()
torch.testing.assert_close(v.grad[0, 0, :, 0], weights[0, 0, 0])
