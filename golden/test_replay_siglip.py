"""The exact SigLIP traces hold for each subject that can take them."""

from attnspec import assert_within, assume, law
from attnspec.kinds.siglip.traces import TRACES, replay
from attnspec.siglip import siglip_cases

PLAIN = {"n": 1, "width": 2, "rows": "integers", "lengths": "drawn", "t": 1.0, "bias": 0.0}


@law("siglip.traces", siglip_cases(trace=list(TRACES), grad=["", "all"], **PLAIN, pairs=True, draws=0))
def test_the_subject_gives_the_trace(loss, case):
    case, batch, _, exact = replay(loss, case)
    assume(loss.takes(case))
    result = loss(batch, loss.wrt(case))
    assert_within(result.loss, exact["loss"], "loss")
    for name, gradient in result.gradients().items():
        assert_within(gradient, exact[name], f"d{name}")
