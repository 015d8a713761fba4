"""The exact SigLIP traces hold for the oracle, and for each subject that can take them."""

import pytest

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.options import Options
from attnspec.core.traces import traces
from attnspec.siglip import Loss, SiglipCase, siglip_cases

TRACES = traces("siglip")


def replay(loss, case):
    """The trace's case and batch, and its exact results in the subject's conventions."""
    given, steps = TRACES[case.trace].inputs, TRACES[case.trace].steps
    (n, width), t = given["x"].shape, given["log_temperature"].exp().item()
    case = case.but(n=n, width=width, t=t, bias=given["bias"].item())
    batch = loss.batch(case, (given["x"], given["y"]))
    rows = "" if loss.conventions["normalisation"] == "inside" else "_unit"
    exact = {
        "loss": steps["loss"],
        "x": steps[f"dx{rows}"],
        "y": steps[f"dy{rows}"],
        "temperature": steps["dlog_temperature"] / (1 if loss.conventions["temperature"] == "log" else t),
        "bias": steps["dbias"],
    }
    expected = loss.expect(batch, backward=True)
    oracle = {"loss": expected.loss, **expected.gradients()}
    # Rounding the exact inputs to the dtype costs at most as much again as the bound.
    return case, batch, oracle, {name: Bounded(exact[name], 2 * oracle[name].bound) for name in exact}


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
