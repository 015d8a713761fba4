"""TransformerEncoderLayer: in eval mode a finite float mask is added to the scores with grad on, and read as
boolean under no_grad."""

import torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
x, positions = torch.randn(1, 6, 32), torch.arange(6)
mask = -0.1 * (positions[:, None] - positions).abs()

with_grad = layer(x, src_mask=mask)
with torch.no_grad():
    torch.testing.assert_close(layer(x, src_mask=mask), with_grad, atol=1e-4, rtol=0)
