"""The exact traces hold for the oracle, and for each subject that can take them."""

import pytest
import torch

from attnspec import assert_within, assume, law
from attnspec.attention import Attend, AttentionCase, attention_cases
from attnspec.attention.bounds import Expected
from attnspec.attention.oracle import Upstream
from attnspec.attention.traces import TRACES, exactly, inputs_of_trace, with_shape_of_trace
from attnspec.core.subject import Conventions


@pytest.mark.parametrize("trace", TRACES)
def test_the_oracle_gives_the_trace(trace):
    case = with_shape_of_trace(AttentionCase(trace=trace, dtype="float64"))
    inputs, upstream = inputs_of_trace(case)
    expected = Expected(inputs, Conventions(Attend.choices))
    results = {step: getattr(expected, step) for step in ("output", "weights", "lse")}
    if upstream is not None:
        results |= {f"d{name}": x for name, x in expected.gradients(Upstream(upstream)).items()}
    for step, oracle in results.items():
        assert oracle.bound.max() < torch.finfo(torch.float32).eps
        assert_within(oracle.value, exactly(case, step, oracle), step)


PLAIN = {"batch": 1, "kv_heads": 1, "group": 1, "keys": 1, "queries": None, "width": 1, "value_width": None}
PLAIN |= {"scores": "integers", "values": "integers", "causal": False, "mask_encoding": "bool"}


@law("attention.traces", attention_cases(trace=list(TRACES), **PLAIN, pairs=True, draws=0))
def test_the_subject_gives_the_trace(attend, case):
    case = with_shape_of_trace(case).but(mask_axes="LS", bias_axes="LS")
    assume(attend.takes(case) and (case.rows == case.keys or case.offset is not None or not case.causal))
    inputs, upstream = inputs_of_trace(case)
    result, expected = attend(inputs), attend.expect(inputs)
    assert_within(result.output, exactly(case, "output", expected.output))
    if upstream is not None:
        oracle = expected.gradients(Upstream(upstream))
        for name, gradient in result.gradients({"output": upstream}).items():
            assert_within(gradient, exactly(case, f"d{name}", oracle[name]), f"d{name}")
