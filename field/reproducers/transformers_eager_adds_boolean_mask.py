"""transformers: eager attention adds a boolean mask to the scores, so it hides nothing. A model passes a
caller's 4-D mask on as it is, and its sdpa backend obeys the same mask."""

import torch
from transformers import LlamaConfig, LlamaModel

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaModel(LlamaConfig(**sizes, vocab_size=8)).eval()
tokens, causal = torch.tensor([[1, 2, 3]]), torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
outputs = []
for backend in ("sdpa", "eager"):
    model.set_attn_implementation(backend)
    outputs.append(model(tokens, attention_mask=causal).last_hidden_state)
torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
