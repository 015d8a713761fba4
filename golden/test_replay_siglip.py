"""The exact SigLIP traces hold for the oracle, and for each subject that can take them."""

import pytest

from attnspec import assert_within, assume, law
from attnspec.core.options import Options
from attnspec.siglip import Loss, SiglipCase, siglip_cases
from attnspec.siglip.traces import TRACES, replay


@pytest.mark.parametrize("normalisation", Loss.choices["normalisation"])
@pytest.mark.parametrize("temperature", Loss.choices["temperature"])
@pytest.mark.parametrize("trace", TRACES)
def test_the_oracle_gives_the_trace(trace, temperature, normalisation):
    reading = Loss(None, Options(settings={"temperature": temperature, "normalisation": normalisation}))
    *_, oracle, exact = replay(reading, SiglipCase(trace=trace, dtype="float64"))
    for name, result in oracle.items():
        assert_within(result.value, exact[name], name)


PLAIN = {"n": 1, "width": 2, "rows": "integers", "lengths": "drawn", "t": 1.0, "bias": 0.0}


@law("siglip.traces", siglip_cases(trace=list(TRACES), grad=["", "all"], **PLAIN, pairs=True, draws=0))
def test_the_subject_gives_the_trace(loss, case):
    case, batch, _, exact = replay(loss, case)
    assume(loss.takes(case))
    result = loss(batch, loss.wrt(case))
    assert_within(result.loss, exact["loss"], "loss")
    for name, gradient in result.gradients().items():
        assert_within(gradient, exact[name], f"d{name}")
