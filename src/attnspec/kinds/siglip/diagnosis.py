"""Finds the named fault that reproduces a loss's wrong results, on inputs that it has not seen yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnspec.core.compare import as_float64
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import Diagnoser
from attnspec.diagnose.faults import FEWEST_WITNESSES, Fault, Witness, diagnosis_of
from attnspec.diagnose.lines.stages import Stages
from attnspec.infer.attempt import attempt, fails
from attnspec.kinds.siglip.cases import DEFAULTS, Batch, SiglipCase
from attnspec.kinds.siglip.oracle import Exact, softplus
from attnspec.kinds.siglip.stages import stages_of
from attnspec.kinds.siglip.subject import Loss


def unit(rows: Tensor, least: float = 0) -> Tensor:
    return torch.div(rows, rows.norm(dim=-1, keepdim=True).clamp(min=least))


@dataclass(frozen=True)
class Call:
    """A batch, with the conventions under which it was made."""

    batch: Batch
    temperature: str
    normalisation: str


@dataclass(frozen=True)
class Steps:
    """The loss in steps, so that a fault can replace one."""

    x: Callable[[Tensor], Tensor] = unit
    y: Callable[[Tensor], Tensor] = unit
    logits: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda cosines, t, b: t * cosines + b
    labels: Callable[[Tensor], Tensor] = lambda matches: 2 * matches - 1
    total: Callable[[Tensor], Tensor] = lambda terms: terms.sum() / len(terms)

    @torch.enable_grad()
    def results(self, call: Call) -> dict[str, Tensor]:
        leaves = {
            name: as_float64(value).clone().requires_grad_() for name, value in vars(call.batch).items()
        }
        x, y, t, b = leaves.values()
        if call.normalisation == "inside":
            x, y = self.x(x), self.y(y)
        logits = self.logits(x @ y.T, t.exp() if call.temperature == "log" else t, b)
        loss = self.total(softplus(-self.labels(torch.eye(len(x))) * logits))
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return {"loss": loss.detach(), **dict(zip(leaves, gradients, strict=True))}


def after_logits(change: Callable[..., Tensor], *arguments: Any) -> Steps:
    return Steps(logits=lambda cosines, t, b: change(t * cosines + b, *arguments))


def both_towers(normalise: Callable[..., Tensor], *arguments: Any) -> Steps:
    return Steps(x=lambda x: normalise(x, *arguments), y=lambda y: normalise(y, *arguments))


DIVIDES = "The temperature divides where it should multiply."
FAULTS = {
    "The loss has the wrong sign.": Steps(total=lambda terms: -terms.sum() / len(terms)),
    "The sum is divided by n², not by n.": Steps(total=torch.mean),
    "The sum is not divided by n.": Steps(total=torch.sum),
    "The sum is divided by 2n, not by n.": Steps(total=lambda terms: terms.sum() / len(terms) / 2),
    "The matches are counted twice.": Steps(total=lambda terms: (terms.sum() + terms.trace()) / len(terms)),
    "Only the matches are counted.": Steps(total=lambda terms: terms.trace() / len(terms)),
    "Only the upper triangle is summed.": Steps(total=lambda terms: terms.triu().sum() / len(terms)),
    "Only the lower triangle is summed.": Steps(total=lambda terms: terms.tril().sum() / len(terms)),
    "The bias has the wrong sign.": Steps(logits=lambda cosines, t, b: t * cosines - b),
    "The bias is never added.": Steps(logits=lambda cosines, t, b: t * cosines),
    "The bias is added before the temperature multiplies.": Steps(logits=lambda c, t, b: t * (c + b)),
    DIVIDES: Steps(logits=lambda c, t, b: c / t + b),
    "The temperature is never applied.": Steps(logits=lambda cosines, t, b: cosines + b),
    "The labels are 0 and 1, not -1 and 1.": Steps(labels=lambda matches: matches),
    "The labels have the wrong sign.": Steps(labels=lambda matches: 1 - 2 * matches),
    "The tower x is not normalised.": Steps(x=torch.clone),
    "The tower y is not normalised.": Steps(y=torch.clone),
    "The columns are normalised, not the rows.": both_towers(lambda rows: unit(rows.T).T),
    "No gradient flows through the rows' lengths.": both_towers(
        lambda rows: rows / rows.norm(dim=-1, keepdim=True).detach()
    ),
    **{f"Rows shorter than {n:g} are left short.": both_towers(unit, n) for n in (1, 0.1, 1e-2)},
    **{
        f"The logits are clamped to ±{n}.": after_logits(torch.clamp, -n, n)
        for n in (10, 20, 30, 50, 80, 100)
    },
    "The logits pass through bfloat16.": after_logits(lambda logits: logits.bfloat16().double()),
    "The logits pass through float16.": after_logits(lambda logits: logits.half().double()),
}


def named_faults(case: SiglipCase) -> Iterator[Fault[Call]]:
    if case.normalise is not None:
        other, verb = ("caller", "does not normalise") if case.normalise else ("inside", "still normalises")
        yield Fault(
            f"With its switch set to {case.normalise}, it {verb} the rows.",
            lambda call: Steps().results(replace(call, normalisation=other)),
        )
    # A loss that divides by a plain t is nearest to one that takes a logarithm, and is read as that.
    yield Fault(DIVIDES, lambda call: FAULTS[DIVIDES].results(replace(call, temperature="linear")))
    for diagnosis, steps in FAULTS.items():
        yield Fault(diagnosis, steps.results)


def multiples(names: list[str]) -> Iterator[Fault[Call]]:
    def times(factor: float, call: Call) -> dict[str, Tensor]:
        return {name: factor * right for name, right in Steps().results(call).items()}

    listed = ", ".join(names)
    advice = " If the loss is not meant for training, pass --set without=backward." * (
        {"x", "y"} <= set(names)
    )
    yield Fault(f"No gradient flows into {listed}.{advice}", partial(times, 0))
    for factor in (-1, 2, 0.5):
        yield Fault(
            f"The gradient of {listed} is {factor:g} times what it should be.", partial(times, factor)
        )


def explain(loss: Loss, case: SiglipCase, boundary: Boundary) -> str | None:
    found = (attempt(partial(witness, loss, one), one).value for one in fresh_cases(loss, case, boundary))
    witnesses = [one for one in found if one and one.wrong]
    if len(witnesses) < FEWEST_WITNESSES:
        return None
    names = list(dict.fromkeys(name for one in witnesses for name in one.wrong))
    if "loss" in names:
        infinite = all(one.results["loss"][0].isinf() for one in witnesses)
        named = diagnosis_of(named_faults(case), witnesses)
        return named or (why_infinite(loss, case, witnesses) if infinite else None)
    named = diagnosis_of([*multiples(names), *named_faults(case)], witnesses)
    otherwise = f"The backward pass gets {', '.join(f'd{name}' for name in names)} wrong."
    return f"The forward pass is right. {named or otherwise}"


def why_infinite(loss: Loss, case: SiglipCase, witnesses: list[Witness[Call]]) -> str:
    """log(sigmoid(z)) and log(1 + exp(-z)) are lost at the same z, so the words name both."""

    def out_of_range(batch: Batch) -> bool:
        wrongness = Exact(batch, loss.conventions, slice(None), slice(None)).wrongness
        return bool(wrongness.to(batch.x.dtype).exp().isinf().any())

    tame = loss.adapt(case.but(t=1.0, bias=0.0, lengths="unit", grad=""))
    if all(out_of_range(one.given.batch) for one in witnesses) and fails(loss.assert_agrees, tame) is False:
        return "The loss is infinite where a pair's sigmoid underflows, or its exponential overflows."
    return "The loss is infinite, though the answer fits its dtype."


def fresh_cases(loss: Loss, case: SiglipCase, boundary: Boundary) -> Iterator[SiglipCase]:
    """Larger and livelier than the counterexample, on which many explanations would agree."""
    for step in range(1, 5):
        fresh = case.but(seed=case.seed + step, grad=case.grad and "all", upstream=1.0)
        changes: dict[str, Any] = {"rows": "normal", "n": case.n + step, "width": case.width + step}
        changes |= {"t": case.t + step / 2, "bias": case.bias - step / 3}
        if step % 2 and case.lengths != "drawn":
            changes["lengths"] = "stretched"
        for name, value in changes.items():
            other = loss.adapt(fresh.but(**{name: value}))
            if loss.takes(other) and boundary.holds(other):
                fresh = other
        yield fresh


def witness(loss: Loss, case: SiglipCase) -> Witness[Call]:
    """A wrong loss decides alone: its gradients may have lost more digits than it has."""
    results = loss.compared(case)
    actual, right = results["loss"]
    with loss.switched(case):
        call = Call(loss.batch(case), loss.conventions["temperature"], loss.conventions["normalisation"])
    return Witness(call, results if right.admits(actual) else {"loss": results["loss"]})


class LossDiagnoser(Diagnoser[Loss, SiglipCase]):
    def explain(self, case: SiglipCase, boundary: Boundary) -> str | None:
        return explain(self.subject, case, boundary)

    def stages(self, case: SiglipCase) -> Stages | None:
        if type(case) is not SiglipCase:  # ranks run in processes of their own
            return None
        with self.subject.switched(case):
            upstream = case.upstream if case.grad else None
            return stages_of(self.subject.batch(case), self.subject.conventions, upstream)

    def lively(self, case: SiglipCase) -> dict[str, Any]:
        return self.ample_sizes(case) | {"rows": "normal", "t": 3.0, "bias": -1.0}

    def ample_sizes(self, case: SiglipCase) -> dict[str, Any]:
        return {"n": max(case.n, 8), "width": max(case.width, 3)}

    def substitutes(self, name: str) -> list[tuple[str, Any]]:
        """A wider dtype runs out of range too, at larger logits."""
        return [("t", max(DEFAULTS["t"]))] if name == "dtype" else []

    def describe(self, name: str, failing: list[Any], every: bool) -> str | None:
        if name == "normalise":
            return f"its switch set to {' or '.join(map(str, failing))}"
        options = {"grad": "gradients required", "chunk": "a chunk size"}
        if name in options:
            return options[name] if every else None
        return super().describe(name, failing, every)
