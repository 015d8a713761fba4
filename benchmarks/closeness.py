"""What `assert_attention_close` accepts and rejects: `python -m benchmarks.closeness right|wrong|time`."""

import math
import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnspec import assert_attention_close

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def halves(x):
    return torch.where(torch.arange(x.shape[2])[:, None] < x.shape[2] // 2, 1.1, -1.1)


def repeated(x, tokens):
    return x[:, :, torch.arange(x.shape[2]) * 7 // 3 % tokens]


# Each makes q, k and v from normal ones. After the first two, they are meant to correlate the roundings.
INPUTS = {
    "normal": lambda q, k, v: (q, k, v),
    "uniform": lambda *qkv: [torch.special.ndtr(x) for x in qkv],
    "tied keys": lambda q, k, v: (q, repeated(k, 1), v),
    "constant": lambda *qkv: [torch.full_like(x, 0.7) for x in qkv],
    "constant values": lambda q, k, v: (q, k, torch.full_like(v, 1.3)),
    "zero queries": lambda q, k, v: (0 * q, k, v),
    "tiny queries": lambda q, k, v: (q / 200, k, k),
    "nearly tied": lambda q, k, v: (q, repeated(k, 1) + k / 50, k),
    "two tokens": lambda q, k, v: (q, repeated(k, 2), repeated(v, 2)),
    "two clusters": lambda q, k, v: (q, repeated(k, 2) + k / 100, repeated(v, 2) + v / 100),
    "repeated rows": lambda q, k, v: (repeated(q, 1), k, v),
    "keys as values": lambda q, k, v: (q, k, k),
    "signs": lambda *qkv: [1.3 * x.sign() for x in qkv],
    "one channel": lambda *qkv: [x[..., :1].expand_as(x) / 2 for x in qkv],
    "halves cancel": lambda q, k, v: (q, k, halves(v) + v / 100),
    "large scores": lambda q, k, v: (3 * q, 2 * k + 1, v),
}


def make(name, dtype, queries, keys, width, heads=(1, 1)):
    generator = torch.Generator().manual_seed(queries + keys)
    normal = [torch.randn(*heads, n, width, generator=generator) for n in (queries, keys, keys)]
    return [x.to(dtype).contiguous() for x in INPUTS[name](*normal)]


def hide(scores, causal):
    """The last query sees every key."""
    queries, keys = scores.shape[-2:]
    later = torch.ones(queries, keys, dtype=torch.bool).triu(1 + keys - queries)
    return scores.masked_fill(later, -math.inf) if causal else scores


def product_in_dtype(a, b):
    """As `a @ b`, which most CPUs are slow at in 16 bits."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def backend(which, q, k, v, causal):
    with sdpa_kernel(which):
        if q.shape == k.shape or not causal:
            return sdpa(q, k, v, is_causal=causal)
        return sdpa(q, k, v, hide(q.new_zeros(q.shape[2], k.shape[2]), causal))


def all_in_dtype(q, k, v, causal):
    """The scale and every tensor are rounded, the normaliser among them."""
    scores = hide(product_in_dtype(q * q.new_tensor(q.shape[-1] ** -0.5), k.mT), causal)
    terms = (scores - scores.amax(-1, keepdim=True)).exp()
    return product_in_dtype(terms / terms.sum(-1, keepdim=True), v)


def log_softmax(q, k, v, causal):
    scores = product_in_dtype(q, k.mT) / q.new_tensor(q.shape[-1] ** 0.5)
    return product_in_dtype(hide(scores, causal).log_softmax(-1).exp(), v)


def truncated(x, dtype):
    nearest = x.to(dtype)
    return nearest.where(nearest.abs() <= x.abs(), nearest.nextafter(torch.zeros_like(nearest)))


def tiled(cast, q, k, v, causal):
    """An online softmax that folds the scale and log₂e into q, and casts its weights."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = hide((q * (q.shape[-1] ** -0.5 / math.log(2))).to(wide) @ k.to(wide).mT, causal)
    top, total, output = scores[..., :1], 0, 0
    for tile, values in zip(scores.split(64, -1), v.to(wide).split(64, -2), strict=True):
        before, top = top, top.maximum(tile.amax(-1, keepdim=True))
        decay, terms = (before - top).exp2(), (tile - top).exp2()
        total = total * decay + terms.sum(-1, keepdim=True)
        output = output * decay + cast(terms, q.dtype).to(wide) @ values
    return cast(output / total, q.dtype)


def rounded_splits(q, k, v, causal):
    wide = torch.promote_types(q.dtype, torch.float32)
    weights = hide(q.to(wide) @ k.to(wide).mT * q.shape[-1] ** -0.5, causal).softmax(-1)
    output = 0
    for part, values in zip(weights.chunk(4, -1), v.to(wide).chunk(4, -2), strict=True):
        share = part.sum(-1, keepdim=True)
        output = output + share * (part @ values / share).nan_to_num().to(q.dtype)
    return output.to(q.dtype)


OTHER_KERNELS = {
    "sdpa math": partial(backend, SDPBackend.MATH),
    "sdpa flash": partial(backend, SDPBackend.FLASH_ATTENTION),
    "all in dtype": all_in_dtype,
    "log softmax": log_softmax,
    "tiled": partial(tiled, torch.Tensor.to),
    "tiled, truncating": partial(tiled, truncated),
    "rounded splits": rounded_splits,
}


def gallery_kernels():
    """Each right kernel of the gallery, without its signature."""
    from gallery import entries

    def call(kernel, q, k, v, causal):
        starts = {f"{name}_starts": torch.tensor([0, x.shape[2]]) for name, x in (("query", q), ("key", k))}
        return kernel(q, k, v, causal=causal, **starts).run()[0]

    right = [entry for entry in entries("attention") if entry.fault is None]
    kernels = {e.name: partial(call, e.subject.kernel) for e in right if hasattr(e.subject, "kernel")}
    return kernels | {"torch_math": OTHER_KERNELS["sdpa math"]}


def distinct_outputs(kernels, q, k, v, causal):
    """Many kernels agree to the bit, and one check serves them all."""
    seen = []
    for name, kernel in kernels.items():
        if name == "half_only" and (q.element_size() > 2 or q.shape[2] % 32 or k.shape[2] % 32):
            continue
        if name == "sizes_need_the_flag" and not causal and (q.shape[2] != k.shape[2] or q.shape[3] > 64):
            continue  # it refuses these
        output = kernel(q, k, v, causal)
        if not any(torch.equal(output, other) for other in seen):
            seen.append(output)
            yield name, output


def settings_of(name):
    narrow = {"float64_arithmetic": "float32"} if name == "other_conventions" else {}
    return {"causal": "bottom_right", **narrow}


def right(shapes=((5, 7, 8), (256, 256, 128), (32, 4096, 24))):
    kernels, worst, checks, alarms = gallery_kernels() | OTHER_KERNELS, {}, 0, 0
    for inputs, dtype, shape, causal in product(INPUTS, DTYPES, shapes, (False, True)):
        q, k, v = make(inputs, dtype, *shape)
        for name, output in distinct_outputs(kernels, q, k, v, causal):
            checks += 1
            try:
                found = assert_attention_close(output, q, k, v, causal=causal, settings=settings_of(name))
                worst[inputs] = max(worst.get(inputs, (0,)), (round(found.worst_ratio, 2), name, str(dtype)))
            except AssertionError as error:
                alarms += 1
                print("false alarm:", inputs, dtype, shape, causal, name, error, flush=True)
    print(*worst.items(), f"{alarms} false alarms in {checks} distinct outputs", sep="\n")


def scaled(factor, q, k, v, causal):
    return sdpa(q, k, v, is_causal=causal, scale=factor * q.shape[-1] ** -0.5)


def grown(factor, q, k, v, causal):
    return sdpa(q, k, v, is_causal=causal) * factor


def lost_keys(count, q, k, v, causal):
    keep = hide(torch.zeros(q.shape[2], k.shape[2], dtype=q.dtype), causal) == 0
    keep[:, k.shape[2] // 2 :][:, :count] = False
    return sdpa(q, k, v, keep)


def late_edge(q, k, v, causal):
    """In the second half of the rows only, where one key is least of the whole."""
    row, key = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    return sdpa(q, k, v, key <= row + (row >= len(row) // 2)) if causal else None


FAULTS = {
    **{f"scale × {factor}": partial(scaled, factor) for factor in (1.1, 1.03, 0.97, 1.01)},
    **{f"output × {factor}": partial(grown, factor) for factor in (1.25, 1.1, 1.03, 1.01)},
    "64 keys lost": partial(lost_keys, 64),
    "one key lost": partial(lost_keys, 1),
    "causal edge one late": late_edge,
}


def wrong():
    for (name, fault), dtype, causal in product(FAULTS.items(), DTYPES[:2], (False, True)):
        q, k, v = make("normal", dtype, 1024, 1024, 128, heads=(2, 8))
        if (output := fault(q, k, v, causal)) is not None:
            try:
                verdict = (
                    f"passes at {assert_attention_close(output, q, k, v, causal=causal).worst_ratio:.2f}"
                )
            except AssertionError as error:
                verdict = f"caught: {error}"
            print(name, dtype, "causal" if causal else "full", verdict, flush=True)


def seconds():
    """CPU seconds on one thread, in float32 and causal."""
    for batch, heads, length, width in (
        (2, 8, 1024, 128),
        (8, 16, 2048, 64),
        (1, 1, 2**15, 64),
        (1, 1, 2**17, 64),
    ):
        q, k, v = make("normal", torch.float32, length, length, width, heads=(batch, heads))
        started = time.process_time()
        output = sdpa(q, k, v, is_causal=True)
        forward = time.process_time()
        assert_attention_close(output, q, k, v, causal=True)
        check = time.process_time() - forward
        print(list(q.shape), f"forward {forward - started:.2f}, check {check:.2f}", flush=True)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "On these inputs")
    {"right": right, "wrong": wrong, "time": seconds}[sys.argv[1]]()
