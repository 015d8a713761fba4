"""What a GPU's arithmetic changes, imitated on a CPU."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import attnspec
from attnspec.core.subject import Subject
from attnspec.diagnose.roundings import to_tf32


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
