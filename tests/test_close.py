"""`assert_attention_close`, in place of `allclose`."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attnspec import AuditError, assert_attention_close
from attnspec.kinds.attention import close, rows
from attnspec.kinds.attention.inputs import Inputs
from benchmarks import closeness
from benchmarks.closeness import make
from gallery.attention.correct import InDtype

SAYS_LITTLE = pytest.mark.filterwarnings("ignore:On these inputs")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads spend longer waiting for each other than these small steps take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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
    found = assert_attention_close(sdpa(q, k, v, is_causal=True), q, k, v, causal=True)
    assert found.rows == list(range(9)) and 0 <= found.worst_ratio < 1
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


@slow
def test_a_large_call_is_checked_on_chosen_rows_and_a_nan_is_always_among_them():
    q, k, v = qkv(queries=3000, keys=3000)
    output = scaled_dot_product_attention(q, k, torch.nn.functional.pad(v, (0, 2)), enable_gqa=True)[..., :6]
    found = assert_attention_close(output, q, k, v)
    assert {0, 1023, 1024, 2999} <= set(found.rows) and len(found.rows) < 100
    assert found.checked[:, :, found.rows].all()
    unchosen = next(row for row in range(100, 3000) if not found.checked[0, 0, row])
    output[0, 0, unchosen, 0] = torch.nan
    with pytest.raises(AssertionError, match=f"{unchosen}, 0. is nan"):
        assert_attention_close(output, q, k, v)


def long_rows(dtype, tokens, keys=20_000):
    """With few `tokens`, keys repeat as they do in text, and so do their rounding errors."""
    generator = torch.Generator().manual_seed(tokens)
    q, k, v = torch.randn(3, 1, 1, keys, 32, generator=generator).to(dtype)
    which = torch.randint(tokens, (keys,), generator=generator)
    return q[:, :, :4], k[:, :, which], v[:, :, which]


@slow
@SAYS_LITTLE
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [2, 30, 1000, 20_000])
def test_long_rows_that_cancel_raise_no_false_alarm(dtype, tokens):
    q, k, v = long_rows(dtype, tokens)
    in_dtype = (q @ k.mT * 32**-0.5).softmax(-1) @ v
    for output in (in_dtype, sdpa(q, k, v), scaled_dot_product_attention(q, k, v)):
        assert_attention_close(output, q, k, v)


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [pytest.param(torch.float32, 131_072, marks=slow), (torch.float16, 20_000), (torch.bfloat16, 4096)],
)
def test_long_rows_that_cancel_are_still_judged(dtype, keys):
    q, k, v = long_rows(dtype, keys, keys)
    forgetful = scaled_dot_product_attention(q, k[:, :, keys // 4 :], v[:, :, keys // 4 :])
    for output in (forgetful, torch.zeros_like(forgetful)):
        with pytest.raises(AssertionError):
            assert_attention_close(output, q, k, v)


@slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fault", ["scale × 1.03", "output × 1.25", "one key lost"])
def test_small_slips_are_caught_in_bfloat16_at_a_real_size(fault, causal):
    q, k, v = make("normal", torch.bfloat16, 1024, 1024, 128, heads=(2, 8))
    with pytest.raises(AssertionError, match="expected"):
        assert_attention_close(closeness.FAULTS[fault](q, k, v, causal), q, k, v, causal=causal)


@slow
def test_the_right_answer_passes_at_that_size():
    q, k, v = make("normal", torch.bfloat16, 1024, 1024, 128, heads=(2, 8))
    assert assert_attention_close(sdpa(q, k, v), q, k, v).checked.all()


def test_rows_are_pooled_over_heads_and_the_slip_is_measured():
    q, k, v = make("normal", torch.bfloat16, 256, 256, 64, heads=(1, 8))
    with pytest.raises(AssertionError, match=r"the output errs as if the scale .* \+(2\.9|3)"):
        assert_attention_close(sdpa(q, k, v, scale=1.03 / 8), q, k, v)


def assert_all_pass(kernels, inputs, dtype, shape, causal):
    q, k, v = make(inputs, dtype, *shape)
    for name, output in closeness.distinct_outputs(kernels, q, k, v, causal):
        assert_attention_close(output, q, k, v, causal=causal, settings=closeness.settings_of(name))


@slow
@SAYS_LITTLE
@pytest.mark.parametrize("shape", [(5, 7, 8), (64, 64, 32), (32, 640, 24)])
@pytest.mark.parametrize("dtype", closeness.DTYPES)
@pytest.mark.parametrize("inputs", ["normal", "uniform", "tied keys", "constant"])
def test_every_right_kernel_of_the_gallery_passes(inputs, dtype, shape):
    for causal in (False, True):
        assert_all_pass(closeness.gallery_kernels(), inputs, dtype, shape, causal)


@SAYS_LITTLE
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)])
@pytest.mark.parametrize("inputs", closeness.INPUTS)
def test_correlated_roundings_raise_no_false_alarm(inputs, dtype):
    assert_all_pass(closeness.OTHER_KERNELS, inputs, dtype, (96, 96, 24), causal=False)


@SAYS_LITTLE
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("option", ["slopes", "two levels", "softcap", "sinks", "window"])
def test_options_raise_no_false_alarm(option, dtype):
    q, k, v = make("halves cancel", dtype, 128, 128, 24)
    distance = (torch.arange(128)[:, None] - torch.arange(128)).abs()
    options = {
        "slopes": {"bias": (-0.07 * distance).to(dtype)},
        "two levels": {"bias": torch.where(torch.arange(128) < 64, 3.3, 4.1)[None, None, None]},
        "softcap": {"softcap": 1.7},
        "sinks": {"sinks": torch.tensor([5.3])},
        "window": {"window": (9, 3)},
    }[option]
    assert_attention_close(InDtype(q, k, v, **options).run()[0], q, k, v, **options)


def test_products_truncated_to_tf32_pass_only_under_that_convention():
    def cut(x):
        return (x.view(torch.int32) & -(2**13)).view(torch.float32)

    q, k, v = make("normal", torch.float32, 256, 256, 32)
    output = cut((cut(q * 32**-0.5) @ cut(k).mT).softmax(-1)) @ cut(v)
    assert_attention_close(output, q, k, v, settings={"float32_products": "tf32"})
    with pytest.raises(AssertionError):
        assert_attention_close(output, q, k, v)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_values_whose_squares_do_not_fit_pass(size):
    q, k, v = make("normal", torch.float64, 32, 32, 8)
    assert_attention_close(sdpa(30 * q, k, size * v), 30 * q, k, size * v)


@slow
@pytest.mark.parametrize("heads", [(slice(None), slice(None)), (0, 5)])
def test_a_tile_of_garbage_is_caught_in_a_large_call(heads):
    q, k, v = (x.expand(8, 16, -1, -1) for x in make("normal", torch.float32, 2048, 2048, 64))
    output = scaled_dot_product_attention(q[:1, :1], k[:1, :1], v[:1, :1]).repeat(8, 16, 1, 1)
    output[(*heads, slice(320, 384))] = 1e6
    with pytest.raises(AssertionError, match=r"output\[0, [05], 3\d\d, "):
        assert_attention_close(output, q, k, v)


@pytest.mark.parametrize(
    ("shape", "in_each_head", "in_some_head"),
    [
        ((8, 16, 2048), 64, 1),
        ((1, 3, 5000), 64, 22),
        ((1, 32, 32_768), 1024, 32),
        ((1, 1, 131_072), 1024, 1024),
    ],
)
def test_no_run_of_rows_goes_unseen(shape, in_each_head, in_some_head):
    chosen = rows.spread_rows(torch.zeros(*shape, 1), keys=shape[2]).flatten(0, 1)
    assert chosen.unfold(1, in_each_head, in_each_head).any(-1).all()
    assert chosen.any(0).unfold(0, in_some_head, 1).any(-1).all()
    assert chosen.sum(1).max() <= shape[2] / in_each_head + 3


@pytest.mark.parametrize("wrong", [1.1, -0.1, torch.inf, torch.nan])
def test_rows_that_are_not_recomputed_must_lie_among_the_values(wrong):
    q, k, v = make("uniform", torch.float32, 50, 50, 8, heads=(1, 2))
    keep = torch.arange(50)[None, None, :, None] != 20
    output = sdpa(q, k, v).where(keep, torch.nan)  # a row without keys may hold anything
    call = output, Inputs(q=q, k=k, v=v, mask=keep), close.conventions_for("torch", {}), torch.tensor([0])
    rows.assert_rows_right(*call)
    output[0, 1, 33, 4] = wrong
    with pytest.raises(AssertionError, match=r"output\[0, 1, 33, 4\] .* between"):
        rows.assert_rows_right(*call)


@contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@pytest.mark.parametrize("most_scores", [close.MOST_SCORES, 0])
@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_modes_change_nothing(mode, most_scores, monkeypatch):
    monkeypatch.setattr(close, "MOST_SCORES", most_scores)
    q, k, v = make("normal", torch.float32, 70, 70, 8)
    right, wrong = sdpa(q, k, v, is_causal=True), sdpa(q, k, v, is_causal=True, scale=1.001 * 8**-0.5)
    plain = assert_attention_close(right, q, k, v, causal=True)
    with mode():
        assert assert_attention_close(right, q, k, v, causal=True) == plain
        with pytest.raises(AssertionError):
            assert_attention_close(wrong, q, k, v, causal=True)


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
