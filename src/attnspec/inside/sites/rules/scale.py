"""site.scale: from the projections to the logits, the scores are multiplied by the scale that is owed."""

import math
from dataclasses import dataclass

import torch

from attnspec.infer.declarations import holders
from attnspec.infer.scale import Scale, Scales, slips
from attnspec.infer.vocabulary import names
from attnspec.inside.replay import NORMS, Mode, Stretch
from attnspec.inside.sites.rules.frequencies import Rotation
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import COPIES, tensors_added
from attnspec.inside.sites.vectors import Vectors, count_of
from attnspec.inside.sites.weighing import Curve
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, Value, lines_of

NOTICEABLE = 2.0**-10  # a factor or a term that matters, and no epsilon


@dataclass(frozen=True)
class Measured:
    scale: Scale | None = None  # None if it is learnt
    on_cosines: bool = False
    boost: float = 1.0  # by rotary tables


def scale_of(site: Site, rotation: Rotation | None) -> Measured | None:
    """None if no row has two keys to compare."""
    check_nothing_is_added(site)
    check_no_stray_factor(site)
    if (curve := site.weighing.curve) is None:
        return None
    if is_learnt(site, curve):
        return Measured()
    slopes = curve.slope[site.weighing.visible.sum(-1) > 1]
    used = float(slopes[(slopes - slopes.median()).abs().argmax()]) * site.q.gain * site.k.gain
    if is_unit(site.q) and is_unit(site.k):
        return Measured(Scale(used * site.width, ""), on_cosines=True)
    roundoff = max(site.q.stretch.roundoff, site.k.stretch.roundoff)
    error = (
        curve.error + 16 * roundoff + 2 * site.occasion.table_roundoff * bool(rotation) + growth_of(site.q)
    )
    # YaRN's factor multiplies the turned channels of q and of k, or else it is folded into the scale.
    kept = rotation.promises if rotation else []
    boosts = [1 + (one.gain**2 - 1) * 2 * len(one.frequencies) / site.width for one in kept] or [1.0]
    verdicts = [(boost, *owed(site, used / boost, error)) for boost in boosts]
    for boost, scale, cause in verdicts:
        if cause is None:
            return Measured(scale, boost=boost)
    boost, scale, cause = verdicts[0]
    if boost != 1 and owed(site, used, error)[1] is None:
        cause = f"It leaves out the factor {boost:.4g} that {kept[0].reason.text} gives the scores"
    found = f"its scores are scaled by {used:.6g}, not {scale.value * boost:.6g}"
    raise site.breach(found, str(cause), site.q.tables * (boost != 1), lines=scaling_lines(site))


def owed(site: Site, used: float, error: float) -> tuple[Scale, str | None]:
    """The scale that it owes, and the cause if it uses another."""
    if given := site.occasion.scale:
        is_kept = math.isclose(used, given, rel_tol=error)
        return Scale(given, "the setting"), None if is_kept else "It does not use the scale of --set scale"
    heads = max(1, count_of(site.q.heads)) * len({one.pair.mix.step for one in site.siblings})
    terms = 1 + sum(value.live for value in tensors_added(site.pair.between))
    scales = Scales(
        site.module, site.width, is_normed=bool(site.q.norms and site.k.norms), has_terms=terms > 1
    )
    known = [*scales.candidates(), *(value for value, _ in slips(heads, site.width))]
    return scales.owed(next((one for one in known if math.isclose(one, used, rel_tol=error)), used), heads)


def is_learnt(site: Site, curve: Curve) -> bool:
    between = site.pair.between
    if not any(value.learnt for step in between.having({"mul", "div"}) for value in between.constants(step)):
        return False
    plain = site.weighing.slopes(Mode.PLAIN)
    return plain is not None and not torch.allclose(plain, curve.slope, rtol=4 * curve.error)


def is_unit(vectors: Vectors) -> bool:
    """Whether it is divided by its length, not by the root of its mean square."""
    return any(step.name in ("linalg_vector_norm", "norm", "sum") for step in vectors.norms)


def growth_of(queries: Vectors) -> float:
    """How far a temperature that follows the position moves over the call, and so may have by its start."""
    if not queries.tables or queries.is_shifted:
        return 0.0
    lengths = queries.of_equal_tokens(0).norm(dim=-1)[(queries.heads == 0) & queries.in_first_stream]
    return float(lengths.max() / lengths.min() - 1)


def with_a_number(stretch: Stretch, *operations: str) -> list[Step]:
    """The steps that combine it with one number, other than a norm's epsilon."""

    def is_a_number(given: object) -> bool:
        if isinstance(given, Value):
            return given not in stretch.values and not given.learnt and given.tensor.numel() == 1
        return isinstance(given, int | float)

    sums = {result for step in stretch.steps if step.reduces for result in step.results}
    steps = stretch.having(operations)
    return [step for step in steps if any(map(is_a_number, step.args)) and sums.isdisjoint(step.inputs)]


def scaling_lines(site: Site) -> list[str]:
    """Where a number is applied, and where the attribute that holds it was set."""
    stretches = (site.pair.between, site.q.stretch, site.k.stretch)
    steps = [step for stretch in stretches for step in with_a_number(stretch, "mul", "div", "add", "sub")]
    applied = {given for step in steps for given in step.args if isinstance(given, float)} - {1.0}
    held = [
        name for name, value in vars(site.module).items() if isinstance(value, float) and value in applied
    ]
    built = lines_that_assign(site.module, [*held, *names("scale", "held_scale", "held_divisor")])
    ran = lines_of(steps or [site.pair.scores.step])
    return [*ran[:1], *built[:1], *ran[1:]]


def check_nothing_is_added(site: Site) -> None:
    for vectors in site.roles:
        sums = with_a_number(vectors.stretch, "add", "sub")
        if sums and not vectors.norms and (added := float(vectors.added.abs().max())) > NOTICEABLE:
            found = f"{added:.4g} is added to every channel of its {vectors.noun}"
            raise site.breach(found, "A number is added where it should multiply", sums)


def check_no_stray_factor(site: Site) -> None:
    """Gates and norms are architecture, but a bare number on the values or the heads is a stray scale."""
    fields = (field for _, each in holders(site.module, configs=True) for field in each.items())
    declared = [value for name, value in fields if isinstance(value, float) and "value" in str(name)]
    for noun, stretch in (("values", site.v.stretch), ("heads", site.merging)):
        factors = with_a_number(stretch, "mul", "div")
        computing = [s for s in stretch.steps if s.pointwise or s.reduces or s.name in NORMS]
        if factors and all(step in factors or step.name in COPIES for step in computing):
            ones = stretch.run({value: torch.ones_like(value.tensor) for value in stretch.sources})
            gain = float(ones[stretch.targets[0]].abs().max())
            if not any(math.isclose(gain, number, rel_tol=NOTICEABLE) for number in (1, *declared)):
                found, cause = f"its {noun} are multiplied by {gain:.4g}", f"A scale is applied to the {noun}"
                raise site.breach(found, cause, factors)
