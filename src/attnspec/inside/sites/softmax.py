"""site.weights: the weights are the softmax of the scores over the keys."""

import math

import torch
from torch import Tensor

from attnspec.core.errors import Undecided
from attnspec.infer.declarations import declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import SOFTMAXES
from attnspec.inside.sites.finding import EXPONENTIALS
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.vectors import varies
from attnspec.inside.sites.weighing import LOUD, QUIET, Curve
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, downstream, upstream

OTHER = "pass --set architecture=other"
LAWS_ALONE = f"To judge it by the laws alone, {OTHER}"
OVERFLOWING = 200.0  # a logit whose exponential no float32 holds
FIXED_SINK = "its weights leave a fixed share to no key, as softmax-1 does. To judge it by the laws alone, "


def arithmetic(site: Site) -> list[Step]:
    """The steps between its scores and its weights that compute, the last first."""
    steps = site.pair.between.steps
    return [
        step
        for step in reversed(steps)
        if step.pointwise or step.reduces or step.name in SOFTMAXES or "masked" in step.name
    ]


def normalisers(site: Site) -> list[Step]:
    return [
        step
        for step in site.pair.between.steps
        if step.name in SOFTMAXES or step.name in ("sum", "logsumexp", "log_softmax")
    ]


def additions(site: Site) -> list[Step]:
    """The steps that bring a mask or a bias to its scores."""
    between = site.pair.between
    steps = [
        s
        for s in between.steps
        if s.name in ("tril", "triu") or any(v.tensor.numel() > 1 for v in between.constants(s))
    ]
    return steps[::-1]


def check_weights(site: Site) -> None:
    weighing = site.weighing
    recorded = weighing.recorded
    if not weighing.scores.result.value.tensor.isfinite().all():
        raise not_finite(site)
    has_keys = weighing.made.any(-1, keepdim=True)
    if (
        not (has_keys.any() or site.occasion.masked)
        or (has_keys & recorded.isnan()).any()
        or weighing.at_rest.isnan().all()
    ):
        found = "its weights are NaN" if recorded.isnan().any() else "its weights do not depend on its scores"
        raise site.breach(
            found,
            "Something between the scores and the softmax wipes them out.",
            [*additions(site), *arithmetic(site)],
        )
    if not (weighing.made.sum(-1) > 1).any():
        return
    if normalisers(site):
        check_sums(site)
    if (curve := weighing.curve) is None:
        cause = "A mask or a bias multiplies the scores, or drowns them, where it should be added."
        raise site.breach("its scores do not move its weights", cause, [*additions(site), *arithmetic(site)])
    if normalisers(site):
        check_formula(site, curve)
    else:
        check_later_division(site, curve)
    check_cap(site, curve)


def not_finite(site: Site) -> Exception:
    def is_broken(step: Step) -> bool:
        return any(v.tensor.is_floating_point() and not v.tensor.isfinite().all() for v in step.results)

    broken = upstream([site.pair.scores.result.value], is_broken)
    holder = broken[0].call.module or site.module
    was_built_so = any(not value.step and not value.tensor.isfinite().all() for value in broken[0].inputs)
    built = lines_that_assign(holder, names("frequency_attribute")) if was_built_so else []
    cause = "This is the first result that is infinite or NaN."
    return site.breach("its scores are not finite", cause, broken[:1], lines=built[:1])


def check_form(site: Site) -> None:
    """The other clauses describe softmax attention, and would wrong anything else."""
    if site.is_over_channels:
        raise Undecided(f"its first product sums over the tokens, as in linear attention. {LAWS_ALONE}")
    if site.pair.between.having(EXPONENTIALS):
        return
    has_features = any(one.activations or one.stretch.having(EXPONENTIALS) for one in (site.q, site.k))
    if (
        has_features
        or any(one.is_shifted for one in site.roles)
        or varies(site.k.token_origins.label, -1).any()
    ):
        raise Undecided(f"it has no softmax, and may be linear attention. {LAWS_ALONE}")
    cause = f"No softmax turns the scores into weights; if that is intended, {OTHER}."
    raise site.breach(
        "its values are weighted by the scores themselves", cause, [site.pair.mix.step, *arithmetic(site)]
    )


def check_sums(site: Site) -> None:
    weighing = site.weighing
    weights, allowed = weighing.recorded, weighing.rounding(0)
    sums = weights.sum(-1)[weighing.visible.any(-1)]
    if ((sums - 1).abs() <= allowed).all() and (weights >= 0).all():
        return None
    worst, over_queries = float(sums[(sums - 1).abs().argmax()]), weights.sum(1)
    found = f"the weights of one query sum to {worst:.4g}"
    if ((over_queries - over_queries.round()).abs() <= allowed * weights.shape[1]).all():
        raise site.breach(found, "The softmax runs over the queries, not over the keys.", normalisers(site))
    curve = weighing.curve
    if (
        curve
        and (sums <= 1 + allowed).all()
        and misfit(site, curve, weighing.signs * 2 / curve.slope) is None
    ):
        return check_sinks(site)
    last = normalisers(site)[-1]
    later = [step for step in arithmetic(site) if step.number > last.number]
    cause = (
        "The weights are changed after the softmax."
        if later and last.name in SOFTMAXES
        else "The weights are not normalised over the keys."
    )
    raise site.breach(found, cause, [*later, *normalisers(site), *arithmetic(site)])


def sinks_of(site: Site) -> list[str]:
    between = site.pair.between
    return sorted(
        {name for step in between.steps for value in between.constants(step) for name in value.learnt}
    )


def check_sinks(site: Site) -> None:
    """With every score 0 and no bias, a row's spare share shows the sink's own logit."""
    weighing, weights = site.weighing, sinks_of(site)
    if any(value.live for step in additions(site) for value in site.pair.between.constants(step)):
        return  # each token has a sink of its own
    if not weights:
        raise Undecided(FIXED_SINK + OTHER)
    rest, rows = weighing.at_rest, weighing.visible.any(-1)
    is_flat = ((rest - rest.amax(-1, keepdim=True)).abs() <= weighing.rounding(0))[weighing.visible].all()
    held = [
        v.tensor
        for s in upstream([site.pair.mix.left.value], site.owner.holds)
        for v in s.inputs
        if not v.step and v.learnt == {weights[0]}
    ]
    if len(weights) > 1 or not is_flat or not held or "sink" not in weights[0]:
        return
    spare = (1 - rest.sum(-1))[rows]
    logits = (spare / rest.amax(-1)[rows]).log()
    error = (logits[:, None] - held[0].cpu().flatten()).abs().amin(1) - weighing.rounding(0) / spare
    if (error > 0).any():
        found = (
            f"a sink acts as the logit {float(logits[error.argmax()]):.4g}, which {weights[0]} does not hold"
        )
        raise site.breach(
            found,
            "The sinks are changed on their way into the softmax.",
            [*additions(site), *arithmetic(site)],
        )


def misfit(site: Site, curve: Curve, scores: Tensor, *, normalised: bool = True) -> str | None:
    """The worst weight for these scores, if it is not the softmax's."""
    weighing = site.weighing
    actual, expected = weighing.weights(scores), weighing.expected(scores, curve)
    if not normalised:
        actual, expected = (one / one.sum(-1, keepdim=True) for one in (actual, expected))
    largest = float(curve(scores).abs().max())
    of_logits = weighing.rounding(largest) + 2 * largest * curve.error
    # A sink's share is a difference of near numbers, and a key too faint to read at rest may weigh anything.
    spare = (1 - weighing.at_rest.sum(-1, keepdim=True)).clamp(min=weighing.rounding(0))
    allowed = of_logits + (weighing.rounding(0) / spare).where(weighing.has_sink, 0)
    error = ((actual - expected).abs() - allowed * expected - weighing.stretch.roundoff).nan_to_num(math.inf)
    error = error.where(weighing.visible, 0)
    if error.max() <= 0:
        return None
    worst = error.argmax()
    return f"with logits up to {largest:.3g}, a weight is {float(actual.flatten()[worst]):.4g} where the softmax gives {float(expected.flatten()[worst]):.4g}"


def check_formula(site: Site, curve: Curve) -> None:
    weighing = site.weighing
    sizes = torch.rand(weighing.made.shape, generator=torch.Generator().manual_seed(1))
    for logit in (QUIET, 4.0, LOUD):
        if found := misfit(site, curve, weighing.signs * sizes * logit / curve.slope):
            clamps = site.pair.between.having({"clamp", "clamp_min", "clamp_max", "hardtanh"})
            cause = (
                "The scores are clamped."
                if clamps
                else "The weights are not the softmax of the scores, a bias and a mask."
            )
            others = [step for step in arithmetic(site) if step.name not in SOFTMAXES]
            raise site.breach(found, cause, [*clamps, *additions(site), *others, *normalisers(site)])
    is_bounded = bool(site.q.norms and site.k.norms)
    loudest = weighing.weights(weighing.made * OVERFLOWING / curve.slope)
    if not is_bounded and not loudest[weighing.visible].isfinite().all():
        cause = "The softmax overflows, since it does not subtract the largest score first."
        raise site.breach(
            f"with logits of {OVERFLOWING:g}, its weights are not finite",
            cause,
            site.pair.between.having(EXPONENTIALS),
        )


def check_later_division(site: Site, curve: Curve) -> None:
    """Weights may be divided by their sum after they meet the values, and the keys may come in chunks."""
    queries = site.q.side.tensor
    chunks = [
        one
        for one in site.siblings
        if one.q.side.tensor.shape == queries.shape and one.q.side.tensor.equal(queries)
    ]
    logits = []
    for weighing in (one.weighing for one in chunks):
        bias = (weighing.at_rest / weighing.at_rest.amax(-1, keepdim=True)).log()
        logits.append((bias + curve(weighing.recorded_scores)).where(weighing.visible, -math.inf))
    values = torch.cat([one.v.side.tensor.cpu().double() for one in chunks], 1)
    expected = (torch.cat(logits, -1).softmax(-1).nan_to_num() @ values).flatten().sort().values
    largest = float(torch.cat(logits, -1).nan_to_num(0, 0, 0).abs().max())
    allowed = (site.weighing.rounding(largest) * len(chunks) + 2 * largest * curve.error) * values.abs().max()
    later = downstream(
        [site.pair.mix.result.value], lambda step: site.owner.holds(step) and site.graph.is_between(step)
    )
    for value in (site.pair.mix.result.value, *(step.results[0] for step in later if step.results)):
        if (
            value.tensor.numel() == len(expected)
            and (value.tensor.cpu().flatten().sort().values - expected).abs().max() <= allowed
        ):
            return
    divisions = [
        step
        for step in later
        if step.name == "div" or (step.name == "mul" and all(v.live for v in step.inputs))
    ]
    if divisions:
        raise Undecided(
            f"it divides by the sum of its weights later, in a way that was not followed. To judge it by the laws alone, {OTHER}"
        )
    cause = "The exponentials of the scores are never divided by their sum."
    raise site.breach("its weights are not normalised", cause, site.pair.between.having(EXPONENTIALS))


def check_cap(site: Site, curve: Curve) -> None:
    said = next((one for one in declarations(site.module, names("softcap")) if one.value > 0), None)
    if (
        said is None
        or said.value == curve.cap
        or (curve.cap and math.isclose(curve.cap, said.value, rel_tol=4 * curve.error))
    ):
        return
    found = f"its scores are capped at {curve.cap:.4g}" if curve.cap else "its scores are not capped"
    scalings = [step for step in arithmetic(site) if step.name in ("mul", "div", "tanh")]
    raise site.breach(
        found, f"It does not apply the cap of {said.reason.text}.", [*scalings, site.pair.scores.step]
    )
