"""The causes behind the hazards, each confirmed on fresh calls."""

import torch

from attnspec.core.compare import Bounded
from attnspec.core.precision import precision_of
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.faults import FEWEST_WITNESSES, UNEXPLAINED
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend


def empty_row(attend: Attend, case: AttentionCase, _: Boundary) -> str | None:
    found = set()
    for step in range(FEWEST_WITNESSES + 1):
        more = {"keys": case.keys + step, "queries": case.queries and case.rows + step}
        inputs = attend.adapt(case.but(seed=case.seed + step, scores="normal", **more)).inputs()
        exact, output = attend.expect(inputs).exact, attend(inputs).output
        if exact.has_keys.all():
            continue
        error = max(UNEXPLAINED, 4 * precision_of(case.torch_dtype).u) * exact.v.abs().amax()
        leaks = {"the mean of the hidden values": exact.v.mean(-2, keepdim=True).expand(output.shape)}
        leaks["what it would be with no key hidden"] = exact.capped.softmax(-1) @ exact.v
        fitting = [
            what for what, x in leaks.items() if Bounded(x, error).only(~exact.has_keys).admits(output)
        ]
        is_nan = (output.isnan() | exact.has_keys).all()
        found.add(("NaN",) if is_nan else tuple(fitting))
    common = sorted(set.intersection(*map(set, found))) if found else []
    return f"A row with no visible key is {common[0]}." if len(common) == 1 else None


def overflow(attend: Attend, case: AttentionCase, _: Boundary) -> str | None:
    """The case has one intermediate beyond float16, which is to blame if a wider range cures it."""
    wider = next(filter(attend.limits.allow, ("float32", "bfloat16")), None)
    attend.assert_right(case.but(scores="normal", values="normal").inputs())
    if wider:
        inputs = case.inputs()
        attend.assert_right(inputs.but(**{x: getattr(inputs, x).to(getattr(torch, wider)) for x in "qkv"}))
    if case.scores == "beyond_float16":
        return wider and "The product q·k overflows float16 before it is scaled."
    return wider and "The sum of weighted values overflows float16 before it is normalised."
