"""Finds the named fault that reproduces a subject's wrong results, on inputs that it has not seen yet."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from attnspec.attention import values
from attnspec.attention.bounds import Expected
from attnspec.attention.cases import AttentionCase
from attnspec.attention.faults import FAULTS, OPTION_FAULTS, Fault
from attnspec.attention.inputs import Inputs
from attnspec.attention.oracle import Backward, Forward, Upstream
from attnspec.core.boundary import Boundary
from attnspec.core.compare import Bounded
from attnspec.core.errors import Discard, Misshapen, Rejected
from attnspec.core.trial import trial

if TYPE_CHECKING:
    from attnspec.attention.subject import Attend

FEWEST_WITNESSES = 3
# An explanation has no bound of its own, so beyond the oracle's it may miss this share of what it explains.
UNEXPLAINED = 0.01
LSE_FAULTS: dict[str, Callable[[Forward], Tensor]] = {
    "is a logarithm to base 2": lambda f: f.lse / torch.tensor(2.0).double().log(),
    "leaves out the sink": lambda f: f.lse + (-f.sink_weight).log1p(),
    "leaves out the row's maximum": lambda f: f.log_total,
    "is only the row's maximum": lambda f: f.peak,
}


@dataclass(frozen=True)
class Witness:
    """One call on which the subject is wrong."""

    inputs: Inputs
    conventions: Mapping[str, str]
    expected: Expected
    upstream: Upstream | None
    results: dict[str, tuple[Tensor, Bounded]]

    @property
    def wrong(self) -> set[str]:
        return {name for name, (actual, right) in self.results.items() if not right.admits(actual)}

    def fits(self, name: str, other: Tensor | None) -> bool:
        """Whether the result `name` is `other`, which is not the right answer."""
        actual, right = self.results[name]
        if other is None or other.shape != actual.shape:
            return False
        gap = (other - right.value).abs().where(right.bound.isfinite(), 0).amax()
        return bool(gap > 0) and Bounded(other, right.bound + UNEXPLAINED * gap).admits(actual)

    def gradients_under(self, fault: Fault) -> dict[str, Tensor]:
        assert self.upstream is not None
        with contextlib.suppress(RuntimeError):
            changed = self.inputs.but(**fault.changes(self.inputs))
            backward = Backward(Forward(changed, self.conventions), self.upstream)
            return {f"d{name}": gradient for name, gradient in backward.gradients.items()}
        return {}


def explain(attend: "Attend", case: AttentionCase, boundary: Boundary) -> str | None:
    witnesses = [found for fresh in fresh_cases(attend, case, boundary) if (found := witness(attend, fresh))]
    if len(witnesses) < FEWEST_WITNESSES:
        return None
    wrong = set.union(*(w.wrong for w in witnesses))
    if "output" in wrong:
        return first(f.diagnosis for f in (*FAULTS, *OPTION_FAULTS) if explains_output(f, witnesses))
    if wrong == {"lse"}:
        fitting = (
            k for k, f in LSE_FAULTS.items() if all(w.fits("lse", f(w.expected.exact)) for w in witnesses)
        )
        return f"The output is right, but the returned log-sum-exp {first(fitting) or 'is not'}."
    if wrong == {"weights"}:
        return "The output is right, but the returned weights are not."
    if wrong & {"lse", "weights"}:
        return None
    return f"The forward pass is right. {explain_gradients(sorted(wrong), witnesses)}"


def first(diagnoses: Iterator[str]) -> str | None:
    """Explanations that fit every witness describe the same behaviour, and the usual ones are listed first."""
    return next(diagnoses, None)


def explains_output(fault: Fault, witnesses: list[Witness]) -> bool:
    return all(w.fits("output", fault.output(w.inputs, w.conventions)) for w in witnesses)


def explain_gradients(wrong: list[str], witnesses: list[Witness]) -> str:
    names = ", ".join(wrong)
    if all(not w.results[name][0].any() for w in witnesses for name in w.wrong):
        return f"No gradient flows into {', '.join(name[1:] for name in wrong)}."

    def explains(fault: Fault) -> bool:
        return all(w.fits(name, w.gradients_under(fault).get(name)) for w in witnesses for name in w.wrong)

    if cause := first(fault.diagnosis for fault in (*FAULTS, *OPTION_FAULTS) if explains(fault)):
        return f"In the backward pass alone: {cause[0].lower()}{cause[1:]}"
    return f"The backward pass gets {names} wrong."


def fresh_cases(attend: "Attend", case: AttentionCase, boundary: Boundary) -> Iterator[AttentionCase]:
    """Larger and livelier than the counterexample, on which many explanations would agree."""
    for step in range(1, 7):
        fresh = case.but(seed=case.seed + step, grad=case.grad and "all", values="normal")
        if case.scores in ("integers", "zero"):
            fresh = fresh.but(scores="normal")
        grown = {"width": step + 2, "keys": step + 3, "batch": step % 2 + 1, "kv_heads": step % 3 + 1}
        grown = {name: getattr(case, name) + more - 1 for name, more in grown.items()}
        for change in (*({name: size} for name, size in grown.items()), {"queries": case.rows + step % 3}):
            other = attend.adapt(fresh.but(**change))
            if attend.takes(other) and boundary.holds(other) and other.work() < 20 * case.work() + 5000:
                fresh = other
        yield fresh


def witness(attend: "Attend", case: AttentionCase) -> Witness | None:
    inputs, upstream = case.inputs(), None
    try:
        with trial(case):
            result, expected = attend(inputs), attend.expect(inputs)
            results = {n: (result[n], getattr(expected, n)) for n in ("output", *inputs.form.returns)}
            if case.wrt:
                flows = {
                    n: values.upstream(case, x, n) * expected.exact.has_keys for n, (x, _) in results.items()
                }
                flows = {n: flow for n, flow in flows.items() if n != "weights"}
                bounds = expected.gradients(upstream := Upstream(**flows))
                results |= {f"d{n}": (x, bounds[n]) for n, x in result.gradients(flows).items()}
    except (Rejected, Discard, Misshapen):
        return None
    if (
        inputs.offset is None
        and inputs.key_lengths is None
        and attend.conventions["causal"] == "bottom_right"
    ):
        inputs = inputs.but(offset=case.keys - case.rows)  # so that a fault can move the edge from there
    found = Witness(inputs, attend.conventions, expected, upstream, results)
    return found if found.wrong else None
