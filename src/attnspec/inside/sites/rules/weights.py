"""site.weights: the weights are the softmax of the scores over the keys."""

import math

import torch
from torch import Tensor

from attnspec.infer.declarations import declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import SOFTMAXES
from attnspec.inside.sites.finding import EXPONENTIALS
from attnspec.inside.sites.site import Site, not_understood
from attnspec.inside.sites.suspects import additions, arithmetic, tensors_added
from attnspec.inside.sites.weighing import LOUD, QUIET, Curve, Weighing
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, downstream, upstream

OVERFLOWING = 200.0  # a logit whose exponential no float32 holds
FLOAT32 = 2.0**-24  # its roundoff
MIDDLING = 4.0  # a logit at which a small cap bends, and no weight has vanished yet


def check_weights(site: Site) -> None:
    weighing, between = site.weighing, site.pair.between
    if not site.pair.scores.result.value.tensor.isfinite().all():
        raise not_finite(site)
    check_precision(site)
    suspects, has_keys = [*additions(between), *arithmetic(between)], weighing.made.any(-1)
    if weighing.recorded[has_keys].isnan().any() or not (has_keys.any() or site.occasion.masked):
        found = "its weights are NaN" if weighing.recorded.isnan().any() else "no score reaches its weights"
        raise site.breach(found, "Something between the scores and the softmax wipes them out", suspects)
    if not (weighing.made.sum(-1) > 1).any():
        return
    if site.pair.normalisers:
        check_sums(site)
    if (curve := weighing.curve) is None:
        cause = "A mask or a bias multiplies the scores, or drowns them, where it should be added"
        raise site.breach("its scores do not move its weights", cause, suspects)
    if site.pair.normalisers:
        check_formula(site, curve)
    else:
        check_later_division(site, curve)
    check_cap(site, curve)


def not_finite(site: Site) -> Exception:
    def is_broken(step: Step) -> bool:
        return any(v.tensor.is_floating_point() and not v.tensor.isfinite().all() for v in step.results)

    first = upstream([site.pair.scores.result.value], is_broken)[0]
    was_built_so = any(not value.step and not value.tensor.isfinite().all() for value in first.inputs)
    built = lines_that_assign(first.call.module or site.module, names("frequency_attribute"))
    cause = "This is the first result that is infinite or NaN"
    return site.breach("its scores are not finite", cause, [first], lines=built[:1] * was_built_so)


def check_precision(site: Site) -> None:
    """The other bounds follow the coarsest format on the way, so that must be one that it was given."""
    stretches = (site.pair.between, *(vectors.stretch for vectors in site.roles))
    given = [one.result.value.tensor.dtype for vectors in site.roles for one in vectors.projections]
    came_coarse = site.occasion.table_roundoff > FLOAT32 or any(dtype.itemsize < 4 for dtype in given)
    casts = [step for stretch in stretches for step in stretch.having({"to_copy"})]
    coarse = [step for step in casts if step.results[0].tensor.dtype in (torch.float16, torch.bfloat16)]
    if coarse and not (came_coarse or site.is_set("precision=mixed")):
        dtype = str(coarse[0].results[0].tensor.dtype).removeprefix("torch.")
        found, cause = f"float32 tokens are cast to {dtype}", f"Its attention passes through {dtype}"
        raise site.breach(found, cause, coarse, unless="precision=mixed")


def check_sums(site: Site) -> None:
    weighing, normalisers = site.weighing, site.pair.normalisers
    weights, allowed, curve = weighing.recorded, weighing.rounding(0), weighing.curve
    sums, over_queries = weights.sum(-1)[weighing.visible.any(-1)], weights.sum(1)
    if ((sums - 1).abs() <= allowed).all() and (weights >= 0).all():
        return
    found = f"the weights of one query sum to {float(sums[(sums - 1).abs().argmax()]):.4g}"
    if ((over_queries - over_queries.round()).abs() <= allowed * weights.shape[1]).all():
        raise site.breach(found, "The softmax runs over the queries, not over the keys", normalisers)
    if curve and (sums <= 1 + allowed).all() and not misfit(weighing, curve, MIDDLING):
        check_sinks(site)
        return
    steps = arithmetic(site.pair.between)
    later = [step for step in steps if step.number > normalisers[-1].number]
    if later and normalisers[-1].name in SOFTMAXES:
        raise site.breach(found, "The weights are changed after the softmax", later)
    raise site.breach(found, "The weights are not normalised over the keys", [*later, *normalisers, *steps])


def check_sinks(site: Site) -> None:
    """With every score 0 and no bias, a row's spare share shows the sink's own logit."""
    weighing, between = site.weighing, site.pair.between
    constants = [value for step in between.steps for value in between.constants(step)]
    if any(value.live for value in tensors_added(between)):  # each token has its own sink, or other keys
        return
    if not (weights := sorted({name for value in constants for name in value.learnt})):
        raise not_understood("its weights leave a fixed share to no key, as softmax-1 does")
    rest, rows, rounding = weighing.at_rest, weighing.visible.any(-1), weighing.rounding(0)
    is_flat = (rest.amax(-1, keepdim=True) - rest <= rounding)[weighing.visible].all()
    if len(weights) > 1 or "sink" not in weights[0] or not is_flat:
        return
    spare = (1 - rest.sum(-1))[rows]
    logits = (spare / rest.amax(-1)[rows]).log()
    held = site.occasion.root.get_parameter(weights[0]).detach().cpu().flatten()
    error = (logits[:, None] - held).abs().amin(1) - rounding / spare
    if (error > 0).any():
        found = f"a sink acts as the logit {float(logits[error.argmax()]):.4g}, which is not in {weights[0]}"
        cause = "The sinks are changed on their way into the softmax"
        raise site.breach(found, cause, [*additions(between), *arithmetic(between)])


def misfit(weighing: Weighing, curve: Curve, logit: float) -> str | None:
    """The worst weight under random logits up to this size, if it is not the softmax's."""
    sizes = torch.rand(weighing.made.shape, generator=torch.Generator().manual_seed(1))
    scores = weighing.signs * sizes * logit / curve.slope
    actual, expected = weighing.weights(scores), weighing.expected(scores, curve)
    # A sink's share is a difference of near numbers.
    spare = (1 - weighing.at_rest.sum(-1, keepdim=True)).clamp(min=weighing.rounding(0))
    of_sink = (weighing.rounding(0) / spare).where(weighing.has_sink, 0)
    allowed = (weighing.rounding(logit) + 2 * logit * curve.error + of_sink) * expected
    error = ((actual - expected).abs() - allowed - weighing.stretch.roundoff).nan_to_num(math.inf)
    if (error := error.where(weighing.visible, 0)).max() <= 0:
        return None
    got, wanted = (float(one.flatten()[error.argmax()]) for one in (actual, expected))
    return f"with logits up to {logit:g}, a weight is {got:.4g} where the softmax gives {wanted:.4g}"


def check_formula(site: Site, curve: Curve) -> None:
    weighing, between = site.weighing, site.pair.between
    if found := next(
        filter(None, (misfit(weighing, curve, logit) for logit in (QUIET, MIDDLING, LOUD))), None
    ):
        if clamps := between.having({"clamp", "clamp_min", "clamp_max", "hardtanh"}):
            raise site.breach(found, "The scores are clamped", clamps)
        others = [step for step in arithmetic(between) if step.name not in SOFTMAXES]
        cause = "The weights are not the softmax of the scores, a bias and a mask"
        raise site.breach(found, cause, [*additions(between), *others, *site.pair.normalisers])
    is_bounded = bool(site.q.norms and site.k.norms)
    loudest = weighing.weights(weighing.made * OVERFLOWING / curve.slope)
    if not is_bounded and not loudest[weighing.visible].isfinite().all():
        found = f"with logits of {OVERFLOWING:g}, its weights are not finite"
        cause = "The softmax overflows, since it does not subtract the largest score first"
        raise site.breach(found, cause, between.having(EXPONENTIALS))


def check_later_division(site: Site, curve: Curve) -> None:
    """Weights may be divided by their sum after they meet the values, and the keys may come in chunks."""

    def logits_of(weighing: Weighing) -> Tensor:
        bias = (weighing.at_rest / weighing.at_rest.amax(-1, keepdim=True)).log()
        return (bias + curve(weighing.recorded_scores)).where(weighing.visible, -math.inf)

    chunks = [one for one in site.siblings if one.q.side.tensor.equal(site.q.side.tensor)]
    logits = torch.cat([logits_of(one.weighing) for one in chunks], -1)
    values = torch.cat([one.v.side.tensor.cpu().double() for one in chunks], 1)
    expected = (logits.softmax(-1).nan_to_num() @ values).flatten().msort()  # in whatever layout it ends
    largest = float(logits.nan_to_num(0, 0, 0).abs().max())
    allowed = (site.weighing.rounding(largest) * len(chunks) + 2 * largest * curve.error) * values.abs().max()
    heads = site.pair.mix.result.value
    later = downstream([heads], lambda step: site.owner.holds(step) and site.graph.is_between(step))
    for value in (heads, *(result for step in later for result in step.results)):
        found = value.tensor.cpu().flatten()
        if len(found) == len(expected) and (found.msort() - expected).abs().max() <= allowed:
            return
    if any(step.name in ("mul", "div") and sum(value.live for value in step.inputs) == 2 for step in later):
        raise not_understood("it divides by the sum of its weights later, and no result is the softmax's")
    cause = "The exponentials of the scores are never divided by their sum"
    raise site.breach("its weights are not normalised", cause, site.pair.between.having(EXPONENTIALS))


def check_cap(site: Site, curve: Curve) -> None:
    said = next((one for one in declarations(site.module, names("softcap")) if one.value > 0), None)
    if said and not math.isclose(curve.cap or math.inf, said.value, rel_tol=4 * curve.error):
        found = f"its scores are capped at {curve.cap:.4g}" if curve.cap else "its scores are not capped"
        scalings = [step for step in arithmetic(site.pair.between) if step.name in ("mul", "div", "tanh")]
        raise site.breach(found, f"It does not apply the cap of {said.reason.text}", scalings)
