"""site.scale: from the projections to the logits, the scores are multiplied by the scale that is owed."""

import math
from dataclasses import dataclass

import torch

from attnspec.infer.declarations import holders
from attnspec.infer.scale import Scales, slips
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import NORMS, Mode, Stretch
from attnspec.inside.sites.heads import count_of
from attnspec.inside.sites.positions import Rotation
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.softmax import normalisers
from attnspec.inside.sites.turning import in_first_stream
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, Value, lines_of

EPSILON = 2.0**-10  # how far a norm's epsilon may move a gain, beyond rounding


@dataclass(frozen=True)
class Measured:
    value: float | None  # None if it is learnt
    source: str = ""


def factors(stretch: Stretch, names: tuple[str, ...] = ("mul", "div", "add", "sub")) -> list[Step]:
    """The steps that combine it with one number."""

    def is_a_number(given: object) -> bool:
        return isinstance(given, int | float) or (
            isinstance(given, Value) and given not in stretch.values and given.tensor.numel() == 1
        )

    sums = {result for step in stretch.steps if step.reduces for result in step.results}  # plus an epsilon
    return [
        step
        for step in stretch.having(names)
        if any(map(is_a_number, step.args)) and sums.isdisjoint(step.inputs)
    ]


def is_unit(vectors: Vectors) -> bool:
    """Whether it is divided by its length, not by the root of its mean square."""
    return any(step.name in ("linalg_vector_norm", "norm", "sum") for step in vectors.norms)


def width_of(site: Site) -> int:
    """Several products may add up to its scores, as under latent attention."""
    size = site.pair.mix.left.value.tensor.numel()
    parts = [
        one
        for one in site.siblings
        if one.pair.mix.step is site.pair.mix.step and one.pair.scores.result.value.tensor.numel() == size
    ]
    return sum(one.q.width for one in parts) or site.q.width


def scale_of(site: Site, rotation: Rotation | None) -> Measured:
    """Raises if the site breaks the clause."""
    weighing, width = site.weighing, width_of(site)
    for vectors in site.roles:
        check_nothing_is_added(site, vectors)
    check_gains_around_it(site)
    if (curve := weighing.curve) is None:
        return Measured(None)
    plain = weighing.slopes(Mode.PLAIN) if has_learnt_factor(site) else None
    if plain is not None and not torch.allclose(plain, curve.slope, rtol=1 / 64):
        return Measured(None, "learnt")
    error = curve.error + 16 * max(
        site.q.stretch.roundoff, site.k.stretch.roundoff, site.occasion.table_roundoff * bool(rotation)
    )
    error += growth_of(site.q)
    slopes = curve.slope[weighing.visible.sum(-1) > 1]
    used = float(slopes[(slopes - slopes.median()).abs().argmax()]) * site.q.gain * site.k.gain
    if is_unit(site.q) and is_unit(site.k):
        return Measured(used * width, "on cosines")
    # YaRN's factor multiplies the turned channels of q and of k, or else it is folded into the scale.
    boosts = (
        [(2 * len(one.frequencies) * (one.gain**2 - 1) + width) / width for one in rotation.promises]
        if rotation
        else []
    )
    breaches = []
    for boost in dict.fromkeys(boosts or [1.0]):
        value, source, cause = judged(site, used / boost, error, width)
        if cause is None:
            return Measured(value, source + f", and YaRN's factor {boost:.4g}" * (boost != 1))
        if boost != 1 and rotation and judged(site, used, error, width)[2] is None:
            cause = f"It leaves out the factor {boost:.4g} by which {rotation.promises[0].reason.text} multiplies the scores."
        breaches.append((f"its scores are scaled by {used:.6g}, not {value * boost:.6g}", cause))
    steps = [
        step for stretch in (site.pair.between, site.q.stretch, site.k.stretch) for step in factors(stretch)
    ]
    ran = lines_of(steps or [site.pair.scores.step])
    tables = [step for step in site.q.tables if rotation and any(one.gain != 1 for one in rotation.promises)]
    built = lines_that_assign(site.module, scale_attributes(site))
    found, cause = breaches[0]
    raise site.breach(found, cause, tables, lines=[*ran[:1], *built[:1], *ran[1:]])


def growth_of(queries: Vectors) -> float:
    """How far a temperature that follows the position moves over the call, and so may have by its start."""
    if not queries.tables or queries.is_shifted:
        return 0.0
    lengths = queries.of_equal_tokens(0).norm(dim=-1)[(queries.heads == 0) & in_first_stream(queries)]
    return float(lengths.max() / lengths.min() - 1)


def has_learnt_factor(site: Site) -> bool:
    between = site.pair.between
    return any(value.learnt for step in between.having({"mul", "div"}) for value in between.constants(step))


def judged(site: Site, used: float, error: float, width: int) -> tuple[float, str, str | None]:
    """The scale that it owes, what that follows from, and the cause if it uses another."""
    heads = max(1, count_of(site.q.heads)) * len({one.pair.mix.step for one in site.siblings})
    if given := site.occasion.scale:
        cause = (
            None if math.isclose(used, given, rel_tol=error) else "It does not use the scale of --set scale."
        )
        return given, "the setting", cause
    scales = Scales(site.module, width, is_normed=bool(site.q.norms and site.k.norms))
    known = [*scales.candidates(), *(value for value, _ in slips(heads, width))]
    nearest = next((value for value in known if math.isclose(value, used, rel_tol=error)), used)
    scale, cause = scales.owed(nearest, heads)
    return scale.value, scale.source, cause


def check_nothing_is_added(site: Site, vectors: Vectors) -> None:
    sums = factors(vectors.stretch, ("add", "sub"))
    if sums and not vectors.norms and (added := float(vectors.added.abs().max())) > EPSILON:
        cause = "A number is added where it should multiply."
        raise site.breach(f"{added:.4g} is added to every channel of its {vectors.noun}", cause, sums)


def check_gains_around_it(site: Site) -> None:
    """Gates and norms are architecture, but a bare number on the values or the heads is a stray scale."""
    is_divided_later = not normalisers(site)
    for noun, stretch in (("values", site.v.stretch), ("heads", site.merging)):
        steps = factors(stretch, ("mul", "div"))
        has_more = any(
            step.reduces
            or step.name in NORMS
            or (step.pointwise and step not in steps and step.name != "clone")
            for step in stretch.steps
        )
        if not steps or has_more or (is_divided_later and noun == "heads"):
            continue
        ones = stretch.run({value: torch.ones_like(value.tensor) for value in stretch.sources})
        gain = float(ones[stretch.targets[0]].abs().max())
        numbers = [
            v
            for _, fields in holders(site.module, configs=True)
            for n, v in fields.items()
            if isinstance(v, float) and "value" in str(n)
        ]
        if not any(math.isclose(gain, number, rel_tol=EPSILON) for number in (1, *numbers)):
            raise site.breach(
                f"its {noun} are multiplied by {gain:.4g}", f"A scale is applied to the {noun}.", steps
            )


def scale_attributes(site: Site) -> list[str]:
    """Those that are named as a scale, or that hold a number which a step applies."""
    stretches = (site.pair.between, site.q.stretch, site.k.stretch)
    applied = {
        given
        for stretch in stretches
        for step in factors(stretch)
        for given in step.args
        if isinstance(given, float)
    }
    held = [
        name
        for name, value in vars(site.module).items()
        if isinstance(value, float) and value in applied - {1.0}
    ]
    return [*held, *names("scale", "held_scale", "held_divisor")]
