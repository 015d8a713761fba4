"""The fresh calls of a subject on which a named fault must prove itself."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import ample_sizes
from attnspec.diagnose.faults import Fault, Witness, reproduces
from attnspec.infer.attempt import attempt
from attnspec.kinds.attention import values
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis.backward_faults import WrongWay, recomputed
from attnspec.kinds.attention.diagnosis.faults import Slip
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Forward, Upstream
from attnspec.kinds.attention.subject import Attend

ORDINARY = ("integers", "zero", "normal", "sparse")
TIE_BREAKERS = ("normal", "sharp", "large", "overflowing", "underflowing")
InputsOf = Callable[[AttentionCase], Inputs]


@dataclass(frozen=True)
class Call:
    """What the subject was given, and the oracle's reading of it."""

    inputs: Inputs
    conventions: Mapping[str, str]
    expected: Expected
    upstream: Upstream | None

    def gradients_under(self, slip: Slip, saved: bool) -> dict[str, Tensor]:
        """`saved`: as in flash kernels, the weights are recomputed from the right row sums."""
        changes = slip.changes(self.inputs)
        if not changes:
            return {}
        return self.gradients_by(
            lambda f, up: recomputed(
                Forward(f.inputs.but(**changes), self.conventions), f if saved else None, up
            )
        )

    def gradients_by(self, wrong_way: WrongWay) -> dict[str, Tensor]:
        assert self.upstream is not None
        with contextlib.suppress(RuntimeError):
            return {f"d{name}": x for name, x in wrong_way(self.expected.exact, self.upstream).items()}
        return {}


def in_the_output(slip: Slip) -> Fault[Call]:
    return Fault(slip.diagnosis, lambda call: {"output": slip.output(call.inputs, call.conventions)})


def agrees(fault: Fault[Call], seen: Witness[Call]) -> bool:
    """Whether the fault gives the subject's output here, be that right or wrong."""
    (actual, right), other = seen.results["output"], fault.results(seen.given)["output"]
    if other is None or other.shape != actual.shape:
        return False
    if not actual.isfinite().all():
        return not other.isfinite().all()
    return right.admits(other) if right.admits(actual) else reproduces(other, actual, right)


def fresh_cases(attend: Attend, case: AttentionCase, boundary: Boundary) -> Iterator[AttentionCase]:
    """Larger and livelier than the counterexample, on which many explanations would agree."""
    for turn in range(24):
        step = turn % 6 + 1
        fresh = case.but(seed=case.seed + turn + 1, grad=case.grad and "all")
        own_values = turn >= 12  # a tiny weight shows only where no large one shares its channel
        if case.values not in ("large", "tiny") and not own_values:
            fresh = fresh.but(values="normal")
        if case.scores in ("integers", "zero", "one_power_of_two") and turn < 18:
            fresh = fresh.but(scores="normal")
        grown = {"width": step + 2, "keys": step + 3, "batch": step % 2 + 1, "kv_heads": step % 3 + 1}
        grown = {name: getattr(case, name) + more - 1 for name, more in grown.items()}
        if turn >= 18:  # a small rounding drowns in the bound of a longer sum
            grown["keys"] = case.keys
        fresh = fresh.but(scale=case.scale and case.scale * (1 + step / 8))
        if case.window:  # a narrow window looks like an edge
            wider = attend.adapt(fresh.but(window=tuple(side and side + step % 3 for side in case.window)))
            fresh = wider if boundary.holds(wider) else fresh
        square = turn % 12 >= 6 and case.rows == case.keys  # some faults need as many queries as keys
        queries = None if square else case.rows + step % 3
        room = (
            [("queries", grown["keys"] + case.rows - case.keys + step % 3)] if case.rows > case.keys else []
        )
        sizes = [*room, *grown.items(), ("queries", queries)]
        if attend.pace == "compiled":  # only shapes that it has already met
            shared = attend.adapt(fresh.but(**ample_sizes(attend, case)))
            fresh, sizes = shared if turn % 12 < 6 and attend.takes(shared) else fresh, []
        for name, size in sizes:
            other = attend.adapt(fresh.but(**{name: size}))
            if attend.takes(other) and boundary.holds(other) and other.work() < 20 * case.work() + 5000:
                fresh = other
        yield fresh


def witness(attend: Attend, case: AttentionCase, inputs_of: InputsOf) -> Witness[Call] | None:
    """None if the subject does not take the case, or answers in another shape."""
    return attempt(lambda: observed(attend, case, inputs_of(case)), case).value


def observed(attend: Attend, case: AttentionCase, inputs: Inputs) -> Witness[Call]:
    result, expected, upstream = attend(inputs), attend.expect(inputs), None
    results = {name: (result[name], getattr(expected, name)) for name in ("output", *inputs.form.returns)}
    if case.wrt:
        flows = {
            name: values.upstream(case, actual, name) * expected.exact.has_keys
            for name, (actual, _) in results.items()
            if name != "weights"
        }
        bounds = expected.gradients(upstream := Upstream(**flows))
        results |= {f"d{name}": (found, bounds[name]) for name, found in result.gradients(flows).items()}
    from_the_corner = inputs.offset is None and inputs.key_lengths is None
    if from_the_corner and attend.conventions["causal"] == "bottom_right":
        inputs = inputs.but(offset=case.keys - case.rows)  # so that a fault can move the edge from there
    return Witness(Call(inputs, attend.conventions, expected, upstream), results)


def tie_breakers(attend: Attend, case: AttentionCase, boundary: Boundary) -> Iterator[Witness[Call]]:
    """Calls of the same form over the whole range of scores, on which the subject may be right or wrong."""
    ample = attend.adapt(
        with_ordinary_scores(case).but(**ample_sizes(attend, case), grad="", values="normal")
    )
    others = [ample.but(scores=scores) for scores in TIE_BREAKERS]
    others += [ample.but(sinks="normal", scores="normal")] if case.sinks else []
    calls: list[tuple[AttentionCase, InputsOf]] = [
        (one, AttentionCase.inputs) for one in filter(boundary.holds, others)
    ]
    calls += [(ample, with_a_lower_bias)] if case.bias else []
    yield from filter(None, (witness(attend, *call) for call in calls))


def with_a_lower_bias(case: AttentionCase) -> Inputs:
    """Low enough to underflow an exponential, and not to be taken for a mask."""
    inputs = case.inputs()
    return inputs.but(bias=None if inputs.bias is None else inputs.bias - 800)


def with_ordinary_scores(case: AttentionCase) -> AttentionCase:
    scores = case.scores if case.scores in ORDINARY else "normal"
    return case.but(scores=scores, bias="normal" if case.bias in ("steep", "far_below") else case.bias)
