"""Turns a recipe into the tensors of one case, with the oracle's answers and nothing left to convention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnspec.core.choices import Conventions
from attnspec.core.compare import Bounded
from attnspec.core.options import Options
from attnspec.kinds.attention import values
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Forward, Upstream
from attnspec.kinds.attention.spelling import lengths_of
from attnspec.kinds.attention.subject import Attend
from attnspec.kinds.attention.traces import exactly, inputs_of_trace
from attnspec.kinds.siglip.cases import SiglipCase
from attnspec.kinds.siglip.subject import Loss
from attnspec.kinds.siglip.traces import replay
from attnspec.vectors.catalogue import Recipe
from attnspec.vectors.selection import FEATURES

LONG, TILE, USUAL_WIDTHS = 1024, 128, {16, 32, 64, 128}


@dataclass(frozen=True)
class Vector:
    features: set[str]
    options: dict[str, Any]
    inputs: dict[str, Tensor]
    results: dict[str, Bounded]


def build(recipe: Recipe) -> Vector:
    if isinstance(recipe.case, AttentionCase):
        return attention_vector(recipe, recipe.case)
    assert isinstance(recipe.case, SiglipCase)
    return siglip_vector(recipe, recipe.case)


def attention_vector(recipe: Recipe, case: AttentionCase) -> Vector:
    conventions = Conventions(Attend.choices)
    conventions.update(recipe.conventions)
    inputs, upstream = inputs_of_trace(case) if case.trace else (case.inputs(), None)
    expected = Expected(inputs, conventions, tied=recipe.clause == "accuracy.ties")
    assert expected.in_range or recipe.clause == "accuracy.overflow", recipe.id
    results = {"output": output_of(recipe.clause, case, expected)}
    results |= {name: getattr(expected, name) for name in inputs.form.returns}
    if recipe.clause == "attention.hidden_keys":
        inputs, spared = with_loud_hidden_keys(case, expected.exact)
        results["output"] = results["output"].only(spared)
    if case.wrt:
        upstream = values.upstream(case, expected.exact.output, "output") if upstream is None else upstream
        results |= {f"d{name}": x for name, x in expected.gradients(Upstream(upstream)).items()}
    if case.trace:
        results = {name: exactly(case, name, result) for name, result in results.items()}
    if "lse" in results:
        results["lse"] = results["lse"].map(lambda x: x.squeeze(-1))
    offsets, corner = offsets_of(inputs, conventions["causal"])
    features = (
        (case.features().keys() & FEATURES.keys()) - {"offset"} - {"mask" if case.additive_mask else ""}
    )
    features |= corner | ({"long"} if max(case.rows, case.keys) > LONG else set())
    if case.rows % TILE or case.keys % TILE or not {case.width, case.channels} <= USUAL_WIDTHS:
        features.add("odd_sizes")
    options = {name: getattr(inputs, name) for name in ("scale", "softcap", "causal", "window")}
    tensors = {
        name: x for name, x in (vars(inputs) | {"upstream": upstream}).items() if isinstance(x, Tensor)
    }
    return Vector(features, options | {"offsets": offsets}, tensors, results)


def output_of(clause: str, case: AttentionCase, expected: Expected) -> Bounded:
    exact = expected.exact
    if clause == "attention.empty_rows":
        return Bounded(exact.output, torch.zeros_like(exact.output)).only(~exact.has_keys)
    if clause == "accuracy.overflow":
        return Bounded(exact.output, exact.output.abs() + expected.precision.largest)
    return expected.constant_output if case.values == "constant" else expected.output


def with_loud_hidden_keys(case: AttentionCase, exact: Forward) -> tuple[Inputs, Tensor]:
    """Makes huge what the second query cannot see. Also returns the rows that see none of it."""
    inputs, loud = exact.inputs, exact.hidden[:, :, 1, :, None]
    k = inputs.k.where(~loud, inputs.k * (-1 if case.scores == "far_below" else 8))
    v = inputs.v.masked_fill(loud, 6e4 if case.dtype == "float16" else 1e30)
    return inputs.but(k=k, v=v), ~(exact.visible & loud.mT).any(-1, keepdim=True)


def offsets_of(inputs: Inputs, corner: str) -> tuple[list[int], set[str]]:
    """Where each sample's first query stands among its keys, and what that asks of a port."""
    query_lengths, key_lengths = lengths_of(inputs)
    corners = {"top_left": [0] * len(key_lengths), "bottom_right": (key_lengths - query_lengths).tolist()}
    offsets = corners[corner] if inputs.offset is None else [inputs.offset] * len(key_lengths)
    fitting = {name for name, there in corners.items() if there == offsets}
    matters = (inputs.causal or inputs.window) and len(fitting) < len(corners)
    return offsets, (fitting or {"offset"}) if matters else set()


def siglip_vector(recipe: Recipe, case: SiglipCase) -> Vector:
    reading = Loss(None, Options(settings=recipe.conventions))
    if case.trace:
        case, batch, _, results = replay(reading, case)
    else:
        batch = reading.batch(case)
        expected = reading.expect(batch, backward=bool(case.grad))
        tiny = recipe.clause == "siglip.tiny_loss"
        results = {"loss": expected.loss_without_cancellation() if tiny else expected.loss}
        results |= expected.gradients() if case.grad else {}
    gradients = {f"d{name}": results[name] for name in vars(batch) if case.grad}
    temperature, inside = recipe.conventions["temperature"], recipe.conventions["normalisation"] == "inside"
    features = case.features().keys() & FEATURES.keys()
    features |= {f"{temperature}_temperature", "normalises" if inside else "unit_rows"}
    features |= {"long"} if case.n > LONG else set()
    options = {"normalise": inside, "log_temperature": temperature == "log"}
    return Vector(features, options, dict(vars(batch)), {"loss": results["loss"], **gradients})
