"""How other test suites check an attention function, on grids cut to CPU size.

Each rule takes a bound subject and says whether it passes. The binding is the auditor's, so every rule gets
layouts and conventions for free. A case that the subject refuses is skipped.
"""

import math
from itertools import product

import torch

from attnspec.attention import Inputs
from attnspec.core.errors import Rejected, Violation
from attnspec.kinds.attention.oracle import visibility

QKV = ("q", "k", "v")
HALVES = (torch.float16, torch.bfloat16)
BASELINES = {}  # most subjects meet the same seeded cases, whose references are the slow part


def draw(sample, dtype, batch, heads, kv_heads, queries, keys, width, value_width=None, **options):
    shapes = [(heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width or width)]
    q, k, v = (sample(batch, *shape).to(dtype) for shape in shapes)
    return Inputs(q=q, k=k, v=v, **options)


def reference(subject, inputs, dtype, upstream):
    """Eager attention with every tensor in `dtype`: the output, then any gradients."""
    leaves = [getattr(inputs, name).detach().to(dtype).requires_grad_(upstream is not None) for name in QKV]
    q, k, v = leaves
    group = q.shape[1] // k.shape[1]
    in_blocks = subject.conventions["grouping"] == "blocks"
    k, v = (x.repeat_interleave(group, 1) if in_blocks else x.repeat(1, group, 1, 1) for x in (k, v))
    scores = matmul(q * inputs.effective_scale, k.mT)
    if inputs.softcap:
        scores = inputs.softcap * torch.tanh(scores / inputs.softcap)
    if inputs.bias is not None:
        scores = scores + inputs.bias.to(dtype)
    visible = visibility(inputs, subject.conventions)
    has_keys = visible.any(-1, keepdim=True)
    output = matmul(scores.masked_fill(~visible & has_keys, -math.inf).softmax(-1) * has_keys, v)
    gradients = [] if upstream is None else torch.autograd.grad(output, leaves, upstream.to(dtype))
    return [x.detach().double() for x in (output, *gradients)]


def matmul(a, b):
    """A half product accumulates in float32, and is much quicker on a CPU when spelt that way."""
    return (a.float() @ b.float()).to(a.dtype) if a.dtype in HALVES else a @ b


def offered(subject, inputs):
    """A subject may take a tensor in some role and yet not have this feature."""
    needs = {"bias": inputs.bias, "bool_mask": inputs.mask, "lengths": inputs.key_lengths}
    return subject.limits.allow(*(name for name, given in needs.items() if given is not None))


def passes(subject, cases, agrees, *, backward):
    """Whether `agrees(inputs, upstream, results)` on every case that the subject takes."""
    backward = backward and subject.limits.allow("backward")
    torch.manual_seed(0)
    for inputs in cases:
        if not offered(subject, inputs):
            continue
        if not inputs.causal and subject.conventions["causality"] == "always":
            inputs = inputs.but(causal=True)
        upstream = None
        try:
            result = subject(inputs.formed(wrt=QKV if backward else ()))
            results = [result.output]
            if backward:
                upstream = torch.randn(result.output.shape).to(inputs.q.dtype)
                results += result.gradients({"output": upstream}).values()
        except Rejected:
            continue
        except Violation:
            return False
        if not agrees(inputs, upstream, [x.double() for x in results]):
            return False
    return True


def within_baseline(subject, factors, floor):
    """Each tensor's largest error is at most a multiple of that of eager attention in the same dtype."""

    def agrees(inputs, upstream, results):
        finer = torch.float32 if inputs.q.dtype in HALVES else torch.float64
        drawn = [
            x if x is None else (x.shape, float(x.double().sum())) for x in (inputs.q, inputs.k, upstream)
        ]
        readings = (subject.conventions["grouping"], subject.conventions["causal"])
        if (key := (*drawn, *readings, inputs.causal)) not in BASELINES:
            exact, baseline = (
                reference(subject, inputs, dtype, upstream) for dtype in (finer, inputs.q.dtype)
            )
            pairs = zip(exact, baseline, strict=True)
            BASELINES[key] = [(right.to(finer), (eager - right).abs().max()) for right, eager in pairs]
        return all(
            (ours - right).abs().max() <= max(factor * error, floor)
            for ours, (right, error), factor in zip(results, BASELINES[key], factors, strict=False)
        )

    return agrees


def close(subject, tolerances):
    """`allclose`, with the (rtol, atol) that `tolerances` gives for the dtype."""

    def agrees(inputs, upstream, results):
        exact = reference(subject, inputs, torch.float64, upstream)
        return all(
            torch.allclose(a, b, *tolerances[inputs.q.dtype]) for a, b in zip(results, exact, strict=True)
        )

    return agrees


def flash_attention_grid():
    lengths = [(113, 203), (128, 217), (256, 512), (512, 256), (1023, 1024)]
    for length, width, kv_heads, causal, dtype in product(
        lengths, (32, 59, 111), (4, 2), (False, True), HALVES
    ):
        yield draw(torch.randn, dtype, 1, 4, kv_heads, *length, width, causal=causal)


def flash_attention_rule(subject):
    return within_baseline(subject, (2, 3, 3, 3), 0)


def flash_attention(subject):
    return passes(subject, flash_attention_grid(), flash_attention_rule(subject), backward=True)


def pytorch_transformers(subject):
    lengths = [(8, 8), (143, 127), (64, 256)]
    grid = product(lengths, (8, 64), (4, 2), ("plain", "causal", "bias", "scale"), (torch.float32, *HALVES))

    def cases():
        for length, width, kv_heads, option, dtype in grid:
            bias = torch.rand(2, 4, *length).to(dtype) if option == "bias" else None
            options = {"causal": option == "causal", "scale": 1 / width if option == "scale" else None}
            yield draw(torch.rand, dtype, 2, 4, kv_heads, *length, width, bias=bias, **options)

    return passes(subject, cases(), within_baseline(subject, (4, 160, 25, 8.5), 1e-5), backward=True)


def opinfo(subject):
    def cases():
        for _, (batch, heads), option in product(range(4), [(1, 1), (4, 4)], ("plain", "causal", "bias")):
            bias = torch.randn(1, 1, 3, 6) if option == "bias" else None
            yield draw(
                torch.randn, torch.float32, batch, heads, heads, 3, 6, 8, causal=option == "causal", bias=bias
            )
        yield draw(torch.randn, torch.float32, 4, 4, 4, 3, 6, 8, 16)

    return passes(subject, cases(), close(subject, {torch.float32: (1.3e-6, 5e-5)}), backward=True)


def kernelbench(subject):
    tolerances = {torch.float32: (1e-4, 1e-4), torch.float16: (1e-2, 1e-2)}
    dtype = torch.float32 if subject.limits.allow("float32") else torch.float16
    cases = (draw(torch.rand, dtype, 2, 4, 4, 128, 128, 64) for _ in range(5))
    return passes(subject, cases, close(subject, tolerances), backward=False)


def onnx_node_tests(subject):
    """The operator's options one at a time on tiny inputs, like its fixed cases."""

    def cases():
        for heads, value_width, causal in product((3, 9), (8, 10), (False, True)):
            options = [{}, {"scale": 0.01}, {"softcap": 2.0}, {"key_lengths": torch.tensor([4, 5])}]
            options += [{"bias": torch.rand(*axes, 4, 6)} for axes in [(1, 1), (2, 1), (2, heads)]]
            options += [{"mask": torch.rand(*axes, 4, 6) < 0.7} for axes in [(1, 1), (2, heads)]]
            options += [
                {"softcap": 2.0, "bias": torch.rand(1, 1, 4, 6)},
                *([{"offset": 2}] if causal else []),
            ]
            for option in options:
                yield draw(
                    torch.rand, torch.float32, 2, heads, 3, 4, 6, 8, value_width, causal=causal, **option
                )

    return passes(subject, cases(), close(subject, {torch.float32: (1e-3, 1e-7)}), backward=False)


RULES = {
    "attention": {
        "flash-attention": flash_attention,
        "PyTorch test_transformers": pytorch_transformers,
        "PyTorch OpInfo": opinfo,
        "KernelBench": kernelbench,
        "ONNX node tests": onnx_node_tests,
    }
}
