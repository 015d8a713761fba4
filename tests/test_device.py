"""What a GPU changes. Its arithmetic is imitated here, and the real backends run where there is one."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec.core.roundings import to_tf32
from attnspec.core.subject import Subject


def in_tf32(q, k, v):
    def product(a, b):
        a, b = (x + (to_tf32(x, nearest=False) - x).detach() for x in (a, b))
        return a @ b

    return product((product(q, k.mT) * q.size(-1) ** -0.5).softmax(-1), v)


def test_tf32_is_a_fault_on_a_cpu_and_a_convention_on_a_gpu(monkeypatch):
    assert attnspec.audit(in_tf32, dtypes="float32", effort="quick").verdict == "violates"
    monkeypatch.setattr(Subject, "may_use_tf32", lambda subject: True)
    assert attnspec.assert_conforms(in_tf32, dtypes="float32").conventions["float32_products"] == "tf32"


def test_sums_in_a_new_order_on_every_call_conform():
    unseeded = torch.Generator().manual_seed(0)

    def like_atomics(q, k, v):
        order = torch.randperm(k.size(-2), generator=unseeded)
        return scaled_dot_product_attention(q, k[..., order, :], v[..., order, :])

    attnspec.assert_conforms(like_atomics, effort="quick")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_a_fused_backend_conforms(backend):
    def attention(query, key, value, is_causal=False):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    attnspec.assert_conforms(attention, device="cuda")
