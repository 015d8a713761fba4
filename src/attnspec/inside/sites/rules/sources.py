"""site.sources: the queries, the keys and the values each come from their own weights."""

from itertools import combinations

from attnspec.infer.vocabulary import role_in
from attnspec.inside.sites.products import Projection
from attnspec.inside.sites.rules.waste import idle_rows, idle_weights
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.source_lines import mentions
from attnspec.inside.tape import CUTS, Naming, Step, Value, downstream, upstream

IGNORED = "names=ignored"


def role_of_weight(name: str) -> str | None:
    return role_in(".".join(name.split(".")[-2:]))


def role_of(projection: Projection) -> str | None:
    return role_of_weight(projection.name)


def check_sources(site: Site) -> None:
    for one, other in combinations(site.roles, 2):
        if not one.channels.isdisjoint(other.channels) and (spare := unused(site)):
            found = f"its {one.noun} and its {other.noun} come from the same rows of weights, and {spare}"
            cause = f"One tensor serves as both the {one.noun} and the {other.noun}"
            raise site.breach(found, cause, [], lines=handovers(site))
    for taker in site.takers:
        if again := [one.step for one in site.graph.takers(taker.result.value) if one.matrix == taker.matrix]:
            raise site.breach(
                f"{taker.name} is applied to its own result", "A projection is applied twice", again
            )
    if site.is_set(IGNORED):
        return
    for vectors in site.roles:
        check_names(site, vectors)
    for vectors in site.roles:
        check_gains(site, vectors)


def unused(site: Site) -> str | None:
    """Sharing is a design unless the role's own weights are there too. A cache of them is no use."""
    serving = site.graph.serving | set(upstream(site.owner.returned[:1]))
    if rows := idle_rows(site, serving):
        return rows
    sizes = {one.weights.tensor.numel() for vectors in site.roles for one in vectors.projections}
    weights = {name: site.occasion.root.get_parameter(name) for name in idle_weights(site, serving)}
    idle = [name for name, weight in weights.items() if role_of_weight(name) or weight.numel() in sizes]
    if idle:
        return f"{idle[0]} is never used"
    # What one projection makes may be cut into parts, or a whole one may lead nowhere.
    made = [one.result.value for one in site.graph.projections.values() if site.owner.holds(one.step)]
    parts = [
        part
        for step in downstream(made, site.graph.is_between)
        if step.name in CUTS and site.owner.holds(step)
        for part in step.results
    ]
    is_lost = any(
        serving.isdisjoint(value.readers) and value not in site.owner.returned for value in (*made, *parts)
    )
    return "a part of what it projects is never used" if is_lost else None


def first_names(site: Site, vectors: Vectors) -> dict[str, str]:
    """What it is first called, by role: its weights' names, or else the first variable's to hold it."""
    if by_weights := {role: one.name for one in vectors.projections if (role := role_of(one))}:
        return by_weights
    own = vectors.way.difference(*(other.way for other in site.roles if other is not vectors))
    first = next((one for one in site.graph.tape.namings if one.value in own), None)
    return {first.role: f"the variable {first.variable}"} if first and vectors.projections else {}


def check_names(site: Site, vectors: Vectors) -> None:
    """A name for one role may serve two, as when the keys are the queries too."""
    for role, name in first_names(site, vectors).items():
        rightful = next(one for one in site.roles if one.noun == role)
        is_a_weight = any(one.name == name for one in vectors.projections)
        has_it = any(one.name == name for one in rightful.projections)
        if not (has_it if is_a_weight else role in first_names(site, rightful)):
            cause = f"The {rightful.noun} and the {vectors.noun} have changed places"
            found = f"its {vectors.noun} come from {name}"
            raise site.breach(found, cause, [], lines=handovers(site), unless=IGNORED)


def gains_of(vectors: Vectors) -> list[tuple[Step, str]]:
    """The weights that it meets after its projection, as those of a norm."""
    stretch = vectors.stretch
    return [(step, name) for step in stretch.steps for v in stretch.constants(step) for name in v.learnt]


def check_gains(site: Site, vectors: Vectors) -> None:
    has_its_own = any(role_of_weight(name) == vectors.noun for name in idle_weights(site, site.needed))
    for step, name in gains_of(vectors):
        rightful = next((one for one in site.roles if one.noun == role_of_weight(name)), vectors)
        if rightful is not vectors and (
            has_its_own or name not in [other for _, other in gains_of(rightful)]
        ):
            cause = f"The {vectors.noun} get what belongs to the {rightful.noun}"
            lines = [*handovers(site)[:1], *site.own_line(step)]
            raise site.breach(
                f"{name} is applied to its {vectors.noun}", cause, [step], lines=lines, unless=IGNORED
            )


def handovers(site: Site) -> list[str]:
    """The lines at which a variable, or a side of a product, first gets what had another role's name."""
    called: dict[Value, set[str]] = {}
    for vectors in site.roles:
        called |= {one.result.value: {role} for one in vectors.projections if (role := role_of(one))}
    ways = set().union(*(vectors.way for vectors in site.roles))

    def names_of(value: Value) -> set[str]:
        inputs = [one for one in value.step.inputs if one in ways] if value.step else []
        return called.get(value) or set().union(*map(names_of, inputs))

    def from_slot(vectors: Vectors) -> Naming:
        product = site.pair.mix.step if vectors is site.v else site.pair.scores.step
        return Naming("", vectors.noun, vectors.side.value, product.lines[:1])

    changes: list[list[str]] = []
    namings = [one for one in site.graph.tape.namings if one.value in ways]
    for naming in (*namings, *map(from_slot, site.roles)):
        before = names_of(naming.value)
        reaches = [one.noun for one in site.roles if naming.value in one.way]
        if before - {naming.role} and naming.role in reaches:  # or it is only a helper's parameter
            misread = [at for line in naming.lines[:1] for at in mentions(line, before - {naming.role})]
            changes.append(list(dict.fromkeys([*misread, *naming.lines[1:], *naming.lines[:1]])))
        if not before or naming.role in reaches:
            called.setdefault(naming.value, before or {naming.role})
    first, second, *_ = [*changes, list(site.pair.scores.step.lines), []]
    return list(dict.fromkeys([*first[:2], *second[:1], *first]))
