"""The exact traces as calls of the loss."""

from attnspec.core.compare import Bounded
from attnspec.core.traces import traces
from attnspec.kinds.siglip.cases import Batch, SiglipCase
from attnspec.kinds.siglip.subject import Loss

TRACES = traces("siglip")


def replay(loss: Loss, case: SiglipCase) -> tuple[SiglipCase, Batch, dict[str, Bounded], dict[str, Bounded]]:
    """The trace's case and batch, and its exact results in the subject's conventions."""
    given, steps = TRACES[str(case.trace)].inputs, TRACES[str(case.trace)].steps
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
