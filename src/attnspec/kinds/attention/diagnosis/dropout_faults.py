"""The causes behind the failures of the dropout laws, each confirmed on fresh calls."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.faults import FEWEST_WITNESSES, Fault, Results, Witness, diagnosis_of
from attnspec.infer.attempt import fails
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis.explain import explain
from attnspec.kinds.attention.diagnosis.faults import FAULTS, Slip
from attnspec.kinds.attention.diagnosis.option_faults import OPTION_FAULTS
from attnspec.kinds.attention.dropout import RATE_RESOLUTION, assert_rate, disjoint_pairs, kept_weights
from attnspec.kinds.attention.oracle import Forward
from attnspec.kinds.attention.subject import Attend

AXES = dict(enumerate(["calls", "samples", "heads", "queries", "keys"]))
BACKWARD = "On such inputs the forward pass is right. The backward pass is wrong only with dropout."
RATES = (0.1, 0.3, 0.7)
MANY: dict[str, Any] = {"batch": 2, "keys": 64, "queries": 256, "width": 64, "value_width": None}
IGNORED = [slip for slip in (*FAULTS, *OPTION_FAULTS) if slip.name.endswith("ignored")]


@dataclass(frozen=True)
class Survivors:
    """A call with dropout, and which of its weights were kept."""

    exact: Forward
    conventions: Mapping[str, str]
    kept: Tensor

    def unscaled(self) -> Results:
        return {"output": (self.exact.weights * self.kept) @ self.exact.v}

    def undropped(self) -> Results:
        return self.unscaled() if (self.kept | self.exact.hidden).all() else {}

    def renormalised(self) -> Results:
        weights = self.exact.weights * self.kept
        return {"output": (weights / weights.sum(-1, keepdim=True)).nan_to_num() @ self.exact.v}


SURVIVOR_FAULTS = [
    Fault("Nothing is dropped.", Survivors.undropped),
    Fault("The weights that survive dropout are not scaled up by 1/(1 - p).", Survivors.unscaled),
    Fault("Dropped keys leave the denominator too.", Survivors.renormalised),
]


def wrong_rate(attend: Attend, case: AttentionCase, _: Boundary) -> str | None:
    attend.assert_agrees(case.but(dropout=0.0))
    read = {p: kept_weights(attend, attend.adapt(case.but(dropout=p, **MANY))) for p in RATES}
    dropped = {p: ~kept[:, 0][visible[:, 0]] for p, (kept, visible) in read.items()}
    if not any(events.any() for events in dropped.values()):
        return "Nothing is dropped."
    factor = round(float(dropped[RATES[-1]].double().mean()) / RATES[-1], 1)
    rules: dict[str, Callable[[float], float]] = {
        "": lambda p: p,
        "The rate is taken for the chance of keeping a weight.": lambda p: 1 - p,
        f"It drops about {factor:g} times as many weights as asked.": lambda p: factor * p,
    }
    for diagnosis, rule in rules.items():
        if not any(fails(assert_rate, events, rule(p), RATE_RESOLUTION, "") for p, events in dropped.items()):
            return diagnosis or None
    return None


def shared_fate(attend: Attend, case: AttentionCase, _: Boundary) -> str | None:
    attend.assert_agrees(case.but(dropout=0.0))
    fresh = attend.adapt(case.but(batch=2, kv_heads=2, keys=max(case.keys, 64), queries=max(case.rows, 16)))
    kept = torch.stack([kept_weights(attend, fresh.but(seed=case.seed + call))[0] for call in (2, 3)])
    kept = kept[:, :, :1] if attend.conventions["dropout_heads"] == "shared" else kept
    if kept.all() or not kept.any():
        return None
    shift = next((shift for shift, same in disjoint_pairs(kept, AXES) if same.all()), None)
    if shift and shift.startswith("keys") and fresh.keys > fresh.channels:  # only some keys were read
        return "In dropout, the pattern repeats along the keys: keys far apart get the same fate."
    return shift and f"In dropout, {shift} always get the same fate."


def wrong_survivors(attend: Attend, case: AttentionCase, boundary: Boundary) -> str | None:
    """With one-hot values the output is the weights, so each fault is tried on the keys that were kept."""
    if fails(attend.assert_agrees, undropped := case.but(dropout=0.0)):
        return explain(attend, undropped, boundary)
    witnesses = [survivors(attend, case, seed) for seed in range(1, FEWEST_WITNESSES + 1)]
    if not any(seen.wrong for seen in witnesses):
        return BACKWARD if case.grad else None
    return diagnosis_of([*SURVIVOR_FAULTS, *map(ignoring, IGNORED)], witnesses)


def survivors(attend: Attend, case: AttentionCase, seed: int) -> Witness[Survivors]:
    fresh = case.but(seed=case.seed + seed, keys=case.keys + 8, queries=case.queries and case.rows + 8)
    inputs = attend.adapt(fresh.but(scores="normal", width=64, value_width=None, grad="")).inputs()
    inputs = inputs.but(v=torch.eye(*inputs.v.shape[2:]).to(inputs.v).expand_as(inputs.v))
    output = attend(inputs).output
    kept = output[..., : inputs.k.shape[2]] != 0
    expected = attend.expect(inputs, kept=kept)
    return Witness(Survivors(expected.exact, attend.conventions, kept), {"output": (output, expected.output)})


def ignoring(slip: Slip) -> Fault[Survivors]:
    def results(call: Survivors) -> Results:
        changed = call.exact.inputs.but(**slip.changes(call.exact.inputs))
        return {"output": Forward(changed, call.conventions, call.kept).output}

    return Fault(slip.diagnosis, results)
