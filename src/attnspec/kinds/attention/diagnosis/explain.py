"""Finds the named fault that reproduces a subject's wrong results, on inputs that it has not seen yet."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, product

import torch
from torch import Tensor

from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.faults import FEWEST_WITNESSES, Fault, Symptom, Witness, confirmed, diagnosis_of
from attnspec.infer.attempt import fails
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis.backward_faults import BACKWARD_FAULTS
from attnspec.kinds.attention.diagnosis.faults import FAULTS, Slip, unmasked
from attnspec.kinds.attention.diagnosis.numeric_faults import NO_MAXIMUM, NUMERIC_FAULTS
from attnspec.kinds.attention.diagnosis.option_faults import OPTION_FAULTS
from attnspec.kinds.attention.diagnosis.witnesses import (
    Call,
    InputsOf,
    agrees,
    fresh_cases,
    in_the_output,
    tie_breakers,
    with_ordinary_scores,
    witness,
)
from attnspec.kinds.attention.oracle import Forward
from attnspec.kinds.attention.subject import Attend

LSE_FAULTS: dict[str, Callable[[Forward], Tensor]] = {
    "is a logarithm to base 2": lambda f: f.lse / torch.tensor(2.0).double().log(),
    "leaves out the sink": lambda f: f.lse + (-f.sink_weight).log1p(),
    "leaves out the row's maximum": lambda f: f.log_total,
    "is only the row's maximum": lambda f: f.peak,
    "passes through bfloat16": lambda f: f.lse.bfloat16().double(),
    "passes through float16": lambda f: f.lse.half().double(),
}
WEIGHT_FAULTS: dict[str, Callable[[Forward], Tensor]] = {
    "are the mean over the heads": lambda f: f.weights.mean(1, keepdim=True).expand_as(f.weights),
    "come from the scores before any key is hidden": lambda f: unmasked(f).softmax(-1),
    "are the scores before the softmax": unmasked,
}
RETURNED = {"lse": ("log-sum-exp", LSE_FAULTS, "is not"), "weights": ("weights", WEIGHT_FAULTS, "are not")}


def explain(
    attend: Attend, case: AttentionCase, boundary: Boundary, inputs_of: InputsOf = AttentionCase.inputs
) -> str | None:
    if "strides" in boundary.fields:
        return None  # what it reads by mistake is our filler, which can mimic a named fault
    fresh = (witness(attend, fresh, inputs_of) for fresh in fresh_cases(attend, case, boundary))
    witnesses = list(islice((w for w in fresh if w and w.wrong), FEWEST_WITNESSES + 1))
    if len(witnesses) < FEWEST_WITNESSES:
        return None
    wrong = {name for w in witnesses for name in w.wrong}
    if "output" in wrong:
        return explain_output(attend, case, boundary, witnesses) or explain_nan(witnesses)
    if wrong in ({"lse"}, {"weights"}):
        (name,) = wrong
        noun, wrong_ways, otherwise = RETURNED[name]
        named = diagnosis_of((in_what_is_returned(name, *way) for way in wrong_ways.items()), witnesses)
        words = f"The output is right, but the returned {noun} {named or otherwise}."
        return words if named else Symptom(words)
    if wrong & {"lse", "weights"}:
        return None
    backward = explain_nan(witnesses) or explain_gradients(sorted(wrong), witnesses)
    return type(backward)(f"On such inputs the forward pass is right. {backward}")


def in_what_is_returned(name: str, words: str, wrong_way: Callable[[Forward], Tensor]) -> Fault[Call]:
    return Fault(words, lambda call: {name: wrong_way(call.expected.exact)})


def explain_output(
    attend: Attend, case: AttentionCase, boundary: Boundary, witnesses: list[Witness[Call]]
) -> str | None:
    faults: Iterable[Slip] = chain(FAULTS, OPTION_FAULTS, scale_faults(witnesses[0]), NUMERIC_FAULTS)
    if case.sinks or case.offset is not None:  # the smallest case has these only if the fault needs them
        faults = chain((f for f in OPTION_FAULTS if f.name in ("sinks_ignored", "top_left")), faults)
    of_bias = [fault for fault in OPTION_FAULTS if fault.name == "bias"] if "bias" in boundary.fields else []
    all_zero = not any(w.results["output"][0].any() for w in witnesses)  # whatever hides every key would fit
    if not fails(
        attend.assert_agrees, with_ordinary_scores(case)
    ):  # among extreme scores, a fault of range mimics others
        faults = (*of_bias, *NUMERIC_FAULTS)
    elif all_zero:
        faults = of_bias if boundary.conditions else [f for f in OPTION_FAULTS if f.name == "zeros"]
    fitting = list(confirmed(map(in_the_output, faults), [w.only("output") for w in witnesses]))
    if len({fault.diagnosis for fault in fitting}) > 1 or (fitting and all_zero):
        calls = list(tie_breakers(attend, case, boundary))  # such as between a clamp at 10 and one at 50
        misses = {fault: sum(not agrees(fault, w) for w in calls) for fault in fitting}
        fitting = sorted((f for f in fitting if not (all_zero and misses[f])), key=misses.__getitem__)
    return fitting[0].diagnosis if fitting else None


def scale_faults(w: Witness[Call]) -> Iterator[Slip]:
    """The scale that best fits one witness, for the others to confirm."""
    actual, right = w.results["output"]

    def misfit(factor: float) -> float:
        output = Forward(
            w.given.inputs.but(scale=factor * w.given.inputs.effective_scale), w.given.conventions
        ).output
        return float((output - actual).where(right.bound.isfinite(), 0).norm())

    best = 1.0
    for step in (2.0, 1.1, 1.01, 1.001):
        while 2**-8 < best < 2**8 and (better := min(best, best * step, best / step, key=misfit)) != best:
            best = better
    factor, scale = float(f"{best:.3g}"), float(f"{best * w.given.inputs.effective_scale:.3g}")
    yield Slip(
        "scale",
        f"The scale is {factor:g} times what it should be.",
        lambda i: {"scale": factor * i.effective_scale},
    )
    yield Slip("scale", f"The scale is {scale:g}, whatever the head width.", lambda _: {"scale": scale})


def overflows_exactly(w: Witness[Call]) -> bool:
    terms = w.given.expected.exact.lse.to(torch.promote_types(w.given.inputs.q.dtype, torch.float32)).exp()
    lost = ~w.results["output"][0].isfinite().all(-1, keepdim=True)
    return bool(lost.any()) and lost.equal(terms.isinf())


def explain_nan(witnesses: list[Witness[Call]]) -> str | None:
    if any(w.results[name][0].isfinite().all() for w in witnesses for name in w.wrong):
        return None
    if all(overflows_exactly(w) for w in witnesses):
        return NO_MAXIMUM
    if any(w.given.expected.exact.has_keys.all() for w in witnesses):
        return Symptom("The wrong results are NaN or infinite.")
    return (
        "Each call that failed has a row with no visible key, and NaN in results that belong to other rows."
    )


def explain_gradients(wrong: list[str], witnesses: list[Witness[Call]]) -> str:
    if all(not w.results[name][0].any() for w in witnesses for name in w.wrong):
        return f"No gradient flows into {', '.join(name[1:] for name in wrong)}."
    named = diagnosis_of(backward_faults(), witnesses)
    return named or Symptom(f"The backward pass gets {', '.join(wrong)} wrong.")


def backward_faults() -> Iterator[Fault[Call]]:
    for diagnosis, wrong_way in BACKWARD_FAULTS.items():
        yield Fault(diagnosis, partial(Call.gradients_by, wrong_way=wrong_way))
    for slip, saved in product((*FAULTS, *OPTION_FAULTS), (False, True)):
        diagnosis = f"In the backward pass alone: {slip.diagnosis[0].lower()}{slip.diagnosis[1:]}"
        yield Fault(diagnosis, partial(Call.gradients_under, slip=slip, saved=saved))
