"""Measurements that each need a process of their own. `python -m ... NAME ARGUMENT...` prints one as JSON."""

import json
import sys
import time
from types import SimpleNamespace

import hypothesis
import torch
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import attnspec
from attnspec.attention import Attend, Inputs, attention_cases
from attnspec.core.choices import Conventions
from attnspec.core.laws import Law
from attnspec.core.options import Options
from attnspec.kinds.attention.contexts import peak_memory
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.search.drawing import SETTINGS
from benchmarks import peers
from benchmarks.speed.subjects import kernel


def timed(work):
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def flash_attention_rule():
    """Seconds for its 120 cases on every core, without the import of torch."""
    agrees, attention = (
        peers.flash_attention_rule(SimpleNamespace(conventions=Conventions(Attend.choices))),
        kernel(),
    )

    def passes(inputs):
        leaves = [x.clone().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
        output = attention(*leaves, causal=inputs.causal)
        upstream = torch.randn_like(output)
        results = (output.detach(), *torch.autograd.grad(output, leaves, upstream))
        verdict = agrees(inputs, upstream, [x.double() for x in results])
        peers.BASELINES.clear()
        return verdict

    torch.manual_seed(0)
    return timed(lambda: [passes(inputs) for inputs in peers.flash_attention_grid()])[0]


def cases_per_second(count=600):
    """One check on the same sizes: from our recipes, and with its elements drawn by Hypothesis."""
    sizes = {
        "batch": [1, 2],
        "kv_heads": [1, 2, 3],
        "keys": [1, 2, 5, 17],
        "queries": [1, 3, 19],
        "width": [1, 3, 8, 16],
    }
    fixed = {"dtype": "float32", "group": 1, "value_width": None, "causal": False}
    judged = []

    @hypothesis.seed(0)
    @hypothesis.settings(SETTINGS, max_examples=count, database=None)
    @hypothesis.given(st.data())
    def by_elements(data):
        batch, heads, keys, queries, width = (data.draw(st.sampled_from(values)) for values in sizes.values())
        elements = st.floats(-4, 4, width=32)
        q, k, v = (
            torch.from_numpy(data.draw(arrays.arrays("float32", (batch, heads, n, width), elements=elements)))
            for n in (queries, keys, keys)
        )
        judged.append(attend.assert_right(Inputs(q=q, k=k, v=v)))

    law = Law(
        "attention.output",
        attention_cases(**sizes, **fixed, draws=count),
        lambda a, c: a.assert_right(c.inputs()),
        0,
    )
    with like_a_worker():
        attend = bind(kernel(), Options())
        check(law, attend)  # Hypothesis reads the imported modules once, for both
        ours, result = timed(lambda: check(law, attend))
        theirs, _ = timed(by_elements)
    return result.cases / ours, len(judged) / theirs


def long_context(length, width=64):
    """Seconds for torch's causal forward pass and for our check of it, and the bytes that the check added."""
    q, k, v = torch.randn(3, 1, 1, int(length), width)
    forward, output = timed(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    close, before = attnspec.assert_attention_close, peak_memory()
    seconds, _ = timed(lambda: close(output, q, k, v, causal=True))
    return forward, seconds, peak_memory() - before


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    print(json.dumps(globals()[name](*arguments)))
