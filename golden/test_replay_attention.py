"""The exact traces hold for each subject that can take them."""

from attnspec import assert_within, assume, law
from attnspec.attention import attention_cases
from attnspec.kinds.attention.oracle import Upstream
from attnspec.kinds.attention.traces import TRACES, exactly, inputs_of_trace, with_shape_of_trace

PLAIN = {"batch": 1, "kv_heads": 1, "group": 1, "keys": 1, "queries": None, "width": 1, "value_width": None}
PLAIN |= {"scores": "integers", "values": "integers", "causal": False, "mask_encoding": "bool"}


@law("attention.traces", attention_cases(trace=list(TRACES), **PLAIN, pairs=True, draws=0))
def test_the_subject_gives_the_trace(attend, case):
    # Fitting turns the causal rule on for a subject that is always causal, but only the trace may.
    case = with_shape_of_trace(case.but(causal=False)).but(mask_axes="LS", bias_axes="LS")
    assume(attend.takes(case) and (case.rows == case.keys or case.offset is not None or not case.causal))
    inputs, upstream = inputs_of_trace(case)
    result, expected = attend(inputs), attend.expect(inputs)
    assert_within(result.output, exactly(case, "output", expected.output))
    if upstream is not None:
        oracle = expected.gradients(Upstream(upstream))
        for name, gradient in result.gradients({"output": upstream}).items():
            assert_within(gradient, exactly(case, f"d{name}", oracle[name]), f"d{name}")
