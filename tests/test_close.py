"""`assert_attention_close`, in place of `allclose`."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnspec import AuditError, assert_attention_close


def sdpa(*tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return scaled_dot_product_attention(*tensors, **options, enable_gqa=tensors[0].ndim == 4)


def qkv(dtype=torch.float32, queries=9, keys=11):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 6)]
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_it_accepts_the_right_answer_and_refuses_a_wrong_scale(dtype):
    q, k, v = qkv(dtype)
    closeness = assert_attention_close(sdpa(q, k, v, is_causal=True), q, k, v, causal=True)
    assert closeness.rows == list(range(9)) and 0 <= closeness.worst_ratio < 1
    with pytest.raises(AssertionError, match="expected"):
        assert_attention_close(sdpa(q, k, v, is_causal=True, scale=1 / 8), q, k, v, causal=True)


def test_it_names_the_wrong_element():
    q, k, v = qkv()
    output = sdpa(q, k, v)
    output[1, 3, 7, 2] += 1e-3
    with pytest.raises(AssertionError, match=r"output\[1, 3, 7, 2\]"):
        assert_attention_close(output, q, k, v)


def test_it_takes_numpy_arrays():
    q, k, v = qkv()
    keep = torch.arange(11) % 3 != 0
    arrays = [x.numpy() for x in (sdpa(q, k, v, keep[None]), q, k, v)]
    assert_attention_close(*arrays, mask=np.broadcast_to(keep.numpy(), (9, 11)))
    with pytest.raises(AssertionError):
        assert_attention_close(*arrays)


def test_masks_are_read_as_torch_reads_them():
    q, k, v = qkv()
    keep = torch.arange(11) % 3 != torch.arange(9)[:, None] % 3
    for mask in (keep, keep.float()):
        assert_attention_close(sdpa(q, k, v, mask), q, k, v, mask=mask)
    with pytest.raises(AssertionError):
        assert_attention_close(sdpa(q, k, v, ~keep), q, k, v, mask=keep)
    assert_attention_close(sdpa(q, k, v, ~keep), q, k, v, mask=keep, settings={"mask": "block"})


def test_like_gives_the_layout_the_corner_and_the_window():
    q, k, v = qkv()
    distance = torch.arange(9)[:, None] + 2 - torch.arange(11)
    output = sdpa(q, k, v, (distance >= 0) & (distance <= 3))
    tensors = [x.transpose(1, 2) for x in (output, q, k, v)]
    assert_attention_close(*tensors, causal=True, window=(3, -1), like="flash-attn")
    with pytest.raises(AssertionError):
        assert_attention_close(*tensors, causal=True, window=(3, -1), like="jax")


@pytest.mark.parametrize("leading", [(0,), (0, 0)])
def test_leading_axes_may_be_left_out(leading):
    q, k, v = (x[:, :2][leading] for x in qkv())
    assert assert_attention_close(sdpa(q, k, v), q, k, v).worst_ratio < 1


def test_a_large_call_is_checked_on_chosen_rows_and_a_nan_is_always_among_them():
    q, k, v = qkv(queries=3000, keys=3000)
    output = scaled_dot_product_attention(q, k, torch.nn.functional.pad(v, (0, 2)), enable_gqa=True)[..., :6]
    rows = assert_attention_close(output, q, k, v).rows
    assert {0, 1023, 1024, 2999} <= set(rows) and len(rows) < 100
    unchosen = next(row for row in range(100, 3000) if row not in rows)
    output[0, 0, unchosen, 0] = torch.nan
    with pytest.raises(AssertionError, match=f"{unchosen}, 0. is nan"):
        assert_attention_close(output, q, k, v)


def long_rows(dtype, tokens, keys=20_000):
    """With few `tokens`, keys repeat as they do in text, and so do their rounding errors."""
    generator = torch.Generator().manual_seed(tokens)
    q, k, v = torch.randn(3, 1, 1, keys, 32, generator=generator).to(dtype)
    which = torch.randint(tokens, (keys,), generator=generator)
    return q[:, :, :4], k[:, :, which], v[:, :, which]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [2, 30, 1000, 20_000])
def test_long_rows_that_cancel_raise_no_false_alarm(dtype, tokens):
    q, k, v = long_rows(dtype, tokens)
    in_dtype = (q @ k.mT * 32**-0.5).softmax(-1) @ v
    for output in (in_dtype, sdpa(q, k, v), scaled_dot_product_attention(q, k, v)):
        assert_attention_close(output, q, k, v)


@pytest.mark.parametrize(("dtype", "keys"), [(torch.float32, 131_072), (torch.float16, 20_000)])
def test_long_rows_that_cancel_are_still_judged(dtype, keys):
    q, k, v = long_rows(dtype, keys, keys)
    forgetful = scaled_dot_product_attention(q, k[:, :, keys // 4 :], v[:, :, keys // 4 :])
    for output in (forgetful, torch.zeros_like(forgetful)):
        with pytest.raises(AssertionError):
            assert_attention_close(output, q, k, v)


def test_a_length_past_the_limit_is_refused():
    x = torch.zeros(1, 1, 1, 1).expand(1, 1, 2**20 + 1, 1)
    with pytest.raises(AuditError, match="At most 1,048,576"):
        assert_attention_close(x, x, x, x)


def test_it_says_so_when_the_bound_cannot_tell():
    q, k, v = qkv(torch.bfloat16, keys=500)
    with pytest.warns(UserWarning, match="says little"):
        assert_attention_close(sdpa(q.abs() + 20, k.abs() + 20, v), q.abs() + 20, k.abs() + 20, v)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: {"k": k.transpose(1, 2)}, "do not fit together"),
        (lambda q, k, v: {"v": v.half()}, "share a dtype"),
        (lambda q, k, v: {"q": q / 0}, "NaN or infinity"),
        (lambda q, k, v: {"mask": torch.ones(2, 11, dtype=torch.bool)}, "mask has shape"),
        (lambda q, k, v: {"like": "flash"}, "flash-attn"),
        (lambda q, k, v: {"q": q.tolist()}, "must be a tensor"),
    ],
)
def test_bad_input_is_named(change, message):
    q, k, v = qkv()
    with pytest.raises(AuditError, match=message):
        assert_attention_close(sdpa(q, k, v), **{"q": q, "k": k, "v": v} | change(q, k, v))
