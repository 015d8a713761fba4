"""The exact traces hold for the oracles."""

import pytest
import torch

from attnspec import Bounded, assert_within
from attnspec.attention import Attend, AttentionCase
from attnspec.core.choices import Conventions
from attnspec.core.options import Options
from attnspec.core.traces import traces
from attnspec.decoder import mean_loss, row_losses
from attnspec.golden.test_replay_mha import replayed
from attnspec.infer.rotary import schemes
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.oracle import Upstream
from attnspec.kinds.attention.traces import exactly, inputs_of_trace, with_shape_of_trace
from attnspec.kinds.mha.oracle import Rotary
from attnspec.kinds.siglip.traces import replay
from attnspec.siglip import Loss, SiglipCase

DECODER = traces("decoder")["decoder"]
TURNS = {name: trace for name, trace in traces("rotary").items() if "pairing" in trace.options}
SCHEMES = {name: trace for name, trace in traces("rotary").items() if "scheme" in trace.options}
# Each value takes a few dozen float64 operations on numbers of about its own size.
ROUNDOFF = 64 * torch.finfo(torch.float64).eps


@pytest.mark.parametrize("trace", traces("attention"))
def test_the_attention_oracle_gives_the_trace(trace):
    case = with_shape_of_trace(AttentionCase(trace=trace, dtype="float64"))
    inputs, upstream = inputs_of_trace(case)
    expected = Expected(inputs, Conventions(Attend.choices))
    results = {step: getattr(expected, step) for step in ("output", "weights", "lse")}
    if upstream is not None:
        results |= {f"d{name}": x for name, x in expected.gradients(Upstream(upstream)).items()}
    for step, oracle in results.items():
        assert oracle.bound.max() < torch.finfo(torch.float32).eps
        assert_within(oracle.value, exactly(case, step, oracle), step)


@pytest.mark.parametrize("name", traces("mha"))
def test_the_multi_head_oracle_gives_the_trace(name):
    *_, oracle, exact = replayed(traces("mha")[name], torch.float64)
    # A module's bound allows float32 arithmetic. The oracle's own roundoff is that much finer.
    finer = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    assert_within(oracle.value, Bounded(exact.value, 2 * finer * exact.bound))


@pytest.mark.parametrize("normalisation", Loss.choices["normalisation"])
@pytest.mark.parametrize("temperature", Loss.choices["temperature"])
@pytest.mark.parametrize("trace", traces("siglip"))
def test_the_siglip_oracle_gives_the_trace(trace, temperature, normalisation):
    reading = Loss(None, Options(settings={"temperature": temperature, "normalisation": normalisation}))
    *_, oracle, exact = replay(reading, SiglipCase(trace=trace, dtype="float64"))
    for name, result in oracle.items():
        assert_within(result.value, exact[name], name)


@pytest.mark.parametrize("prefix", ["", "changed_"])
@pytest.mark.parametrize(("step", "oracle"), [("losses", row_losses), ("loss", mean_loss)])
def test_the_cross_entropy_oracle_gives_the_trace(prefix, step, oracle):
    found = oracle(DECODER.steps["logits"], DECODER.inputs[f"{prefix}targets"].long(), torch.float64)
    assert found.bound.max() < torch.finfo(torch.float32).eps
    assert_within(found.value, Bounded(DECODER.steps[prefix + step], found.bound), step)


@pytest.mark.parametrize("name", TURNS)
def test_the_rotary_oracle_gives_the_trace(name):
    options, inputs, steps = TURNS[name].options, TURNS[name].inputs, TURNS[name].steps
    rotary = Rotary(options["pairing"], inputs["base"].item(), options["turned"])
    q, k = (rotary.apply(inputs[role][None, None], inputs["positions"])[0, 0] for role in "qk")
    for step, found in {"turned_q": q, "turned_k": k, "scores": q @ k.T}.items():
        torch.testing.assert_close(found, steps[step], rtol=0, atol=ROUNDOFF * steps[step].abs().max())


@pytest.mark.parametrize("name", SCHEMES)
def test_the_scheme_gives_the_trace(name):
    options, steps = dict(SCHEMES[name].options), SCHEMES[name].steps
    numbers = {role: value.tolist() for role, value in SCHEMES[name].inputs.items()}
    scheme, mscale, gain = options.pop("scheme"), numbers.pop("mscale", 1), 1.0
    if scheme == "yarn":
        gain = schemes.yarn_gain(numbers["factor"], mscale)
    if scheme == "longrope":
        gain = schemes.longrope_gain(numbers.pop("factor"), numbers.pop("context"))
    frequencies = getattr(schemes, scheme)(**numbers, **options)
    torch.testing.assert_close(frequencies, steps["frequencies"], rtol=ROUNDOFF, atol=0)
    assert gain == pytest.approx(steps["gain"].item(), rel=ROUNDOFF, abs=0)
