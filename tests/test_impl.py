"""What the audits do not ask of impl/: the decoder's exact trace, its own conventions, and that it learns."""

import json
import math
from importlib.resources import files

import pytest
import torch

from attnspec.impl.attention import attention
from attnspec.impl.decoder import Decoder
from attnspec.impl.multihead import FusedMultiHeadAttention
from attnspec.impl.siglip import SigLIPLoss
from attnspec.impl.train import train


def test_the_decoder_reproduces_the_exact_trace():
    trace = json.loads((files("attnspec.golden") / "traces" / "decoder.json").read_text(encoding="utf-8"))
    exact = {
        name: torch.tensor(value["decimal"], dtype=torch.float64)
        for name, value in (trace["inputs"] | trace["steps"]).items()
    }
    linear = {"q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "up": "w_up", "down": "w_down", "head": "head"}
    model = Decoder(vocab_size=3, context=3, width=2, key_width=1, hidden_width=2).double()
    model.load_state_dict(
        {f"{name}.weight": exact[name] for name in ("token_embedding", "position_embedding")}
        | {f"{layer}.weight": exact[name].T for layer, name in linear.items()}
    )
    tokens = exact["tokens"].long()

    # Fewer than 64 roundings lie on any path from an input to a result, and no term is above 6.
    bound = 64 * 6 * torch.finfo(torch.float64).eps / 2
    assert (model(tokens) - exact["logits"]).abs().max() <= bound
    for targets, loss in (("targets", "loss"), ("changed_targets", "changed_loss")):
        assert (model(tokens, exact[targets].long())[1] - exact[loss]).abs() <= bound


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("additive", [False, True], ids=["bool", "float"])
def test_a_query_with_no_key_gets_zeros_and_finite_gradients(dtype, additive):
    q, k, v = (torch.ones(2, 3, dtype=dtype, requires_grad=True) for _ in range(3))
    keep = torch.tensor([[False, True], [True, True]])  # causality hides the only key kept for query 0
    output, weights = attention(q, k, v, keep.log() if additive else keep, causal=True, return_weights=True)
    assert output.dtype == weights.dtype == dtype
    assert weights.tolist() == [[0, 0], [0.5, 0.5]]
    assert output.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(output.sum(), (q, k, v)))


def test_malformed_input_is_refused():
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match="mask must be"):
        attention(x, x, x, x.long())
    with pytest.raises(ValueError, match="equal heads"):
        FusedMultiHeadAttention(6, 4)
    with pytest.raises(ValueError, match="context of 2"):
        Decoder(context=2)(torch.zeros(3, dtype=torch.long))
    model, cache = Decoder(context=2), []
    model(torch.zeros(2, dtype=torch.long), cache=cache)
    with pytest.raises(ValueError, match="3 tokens do not fit"):
        model(torch.zeros(1, dtype=torch.long), cache=cache)
    with pytest.raises(ValueError, match="must both be"):
        SigLIPLoss()(x, x[:1])


def test_siglip_learns_its_temperature_and_bias_from_the_papers_start():
    start = {name: value for name, value in SigLIPLoss().named_parameters() if value.requires_grad}
    assert start == {"log_temperature": torch.tensor(math.log(10)), "bias": torch.tensor(-10.0)}


def test_training_aligns_the_towers():
    assert train(steps=0) < 0.05
    assert train() >= 0.99
