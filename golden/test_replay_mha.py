"""The exact multi-head trace holds for the oracle, and for each subject that can take it."""

import pytest
import torch

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.traces import traces
from attnspec.mha import Weights, mha_cases
from attnspec.mha.oracle import multi_head

TRACES = traces("mha")


def replayed(trace, dtype):
    """The inputs, the oracle's answer, and the exact one. Rounding the inputs at most doubles the bound."""
    x, *matrices = (trace.inputs[name].to(dtype) for name in ("x", "wq", "wk", "wv", "wo"))
    oracle = multi_head(x[None], Weights(*matrices), trace.options["heads"], causal=False)
    return x[None], Weights(*matrices), oracle, Bounded(trace.steps["output"][None], 2 * oracle.bound)


@pytest.mark.parametrize("name", TRACES)
def test_the_oracle_gives_the_trace(name):
    *_, oracle, exact = replayed(TRACES[name], torch.float64)
    assert oracle.bound.max() < torch.finfo(torch.float32).eps
    assert_within(oracle.value, exact)


PLAIN = {"batch": 1, "length": 3, "causal": False, "matrices": "selecting"}


@law("mha.traces", mha_cases(needs="non_causal", trace=list(TRACES), **PLAIN, draws=0))
def test_the_subject_gives_the_trace(module, case):
    x, weights, _, exact = replayed(TRACES[case.trace], case.torch_dtype)
    module.placed()
    assume((module.width, module.heads) == (x.shape[-1], TRACES[case.trace].options["heads"]))
    assert_within(module(case, x, weights), exact)
