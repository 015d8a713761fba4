"""site.sources and site.waste: each role has its own weights, and no weight or result goes unused."""

import re
from itertools import combinations

import torch

from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import names, words_of
from attnspec.inside.replay import Mode, Stretch
from attnspec.inside.sites.products import Projection
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.tape import OPAQUE, Step, downstream, lines_of, upstream

LETTERS = {"queries": "q", "keys": "k", "values": "v"}
# They change no number, or only round it, so dropping one shows in another clause or not at all.
MOVES = {
    "view",
    "unsafe_view",
    "transpose",
    "permute",
    "t",
    "expand",
    "clone",
    "to_copy",
    "copy",
    "cat",
    "stack",
}
MOVES |= {"index", "gather", "index_select"}
MOVES |= {
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "unbind",
    "squeeze",
    "unsqueeze",
    "repeat",
    "overwritten",
}
OVERRIDE = "if that is intended, pass --set unused=allowed."


def role_in(name: str) -> str | None:
    """The one role that a weight's name gives it, as `k_proj`, `wk` and `to_key` do."""
    words = {re.sub(r"^w(?=[qkv]$)", "", word) for word in words_of(".".join(name.split(".")[-2:]))}
    roles = [noun for noun, letter in LETTERS.items() if not words.isdisjoint(names(letter))]
    return roles[0] if len(roles) == 1 and words.isdisjoint(("kv", "qk", "qkv")) else None


def matrix_name(projection: Projection) -> str:
    return min(projection.weights, default="its projection")


def channels_of(vectors: Vectors) -> set[int]:
    return set(vectors.channel_origins.label.unique().tolist()) - {-1}


def check_sources(site: Site) -> None:
    for one, other in combinations(site.roles, 2):
        shared = not channels_of(one).isdisjoint(channels_of(other))
        if shared and (spare := unused(site)):
            found = f"its {one.noun} and its {other.noun} come from the same rows of weights, and {spare}"
            raise site.breach(
                found,
                f"One tensor serves as both the {one.noun} and the {other.noun}.",
                *fork(site, one, other),
            )
    if site.occasion.conventions.get("names") == "ignored":
        return
    for vectors in site.roles:
        for projection in vectors.projections:
            name = matrix_name(projection)
            own = next((one for one in site.roles if one.noun == role_in(name)), vectors)
            if projection not in own.projections:
                cause = f"The {own.noun} and the {vectors.noun} have changed places"
                cause += "; if that is intended, pass --set names=ignored."
                raise site.breach(f"{name} makes its {vectors.noun}", cause, crossing(site, vectors, own))
        for step, name in gains_of(vectors):
            own = next((one for one in site.roles if one.noun == role_in(name)), vectors)
            if all(name != other for _, other in gains_of(own)):
                cause = f"The {vectors.noun} get what belongs to the {own.noun}; if that is intended, pass --set names=ignored."
                raise site.breach(f"{name} is applied to its {vectors.noun}", cause, [step])


def gains_of(vectors: Vectors) -> list[tuple[Step, str]]:
    """The weights that it meets after its projection, as those of a norm."""
    stretch = vectors.stretch
    return [
        (step, name) for step in stretch.steps for value in stretch.constants(step) for name in value.learnt
    ]


def unused(site: Site) -> str | None:
    """Sharing is a design unless the role's own weights are there too."""
    if rows := idle_rows(site):
        return rows
    idle = [name for name in idle_weights(site) if role_in(name)]
    if idle:
        return f"{idle[0]} is never used"
    return "a result of its own is thrown away" if site.discarded else None


def fork(site: Site, one: Vectors, other: Vectors) -> tuple[list[Step]]:
    """Where the two part ways: first on the way of the role that lost its own weights."""
    named = {
        role_in(matrix_name(projection)) for projection in one.projections if projection in other.projections
    }
    third = next(vectors for vectors in site.roles if vectors not in (one, other))
    if named & {one.noun, other.noun}:
        is_robbed = other.noun in named
    else:  # fused weights mostly hold q, k and v in that order
        first = site.graph.first_channel[one.projections[0]]
        rank = (min(channels_of(one) & channels_of(other)) - first) // one.width
        is_robbed = rank > 0 and (
            one is site.q
            or min(channels_of(one)) - min(channels_of(third), default=0) > len(channels_of(third))
        )
    robbed, robber = (one, other) if is_robbed else (other, one)
    return (
        [
            next(s for s in way_of(site, a) if s not in way_of(site, b)[:-1])
            for a, b in ((robbed, robber), (robber, robbed))
        ],
    )


def way_of(site: Site, vectors: Vectors) -> list[Step]:
    return [*vectors.steps, site.pair.mix.step if vectors is site.v else site.pair.scores.step]


def crossing(site: Site, one: Vectors, other: Vectors) -> list[Step]:
    return [way_of(site, one)[-1], way_of(site, one)[0], way_of(site, other)[0]]


def idle_rows(site: Site) -> str | None:
    """The channels of a projection that no site reads, if nothing else does either."""
    graph, owner = site.graph, site.owner
    read = {channel for one in site.siblings for vectors in one.roles for channel in channels_of(vectors)}
    feeding = dict.fromkeys(
        p for one in site.siblings for role in one.roles for stream in role.streams.values() for p in stream
    )
    for projection in feeding:
        alike = [p for p in feeding if (p.weights, p.channels) == (projection.weights, projection.channels)]
        spare = [
            c
            for c in range(projection.channels)
            if all(graph.first_channel[p] + c not in read for p in alike)
        ]
        if not spare:
            continue
        result = projection.result.value
        steps = downstream([result], lambda step: graph.is_between(step) and owner.holds(step))
        values = [result, *(value for step in steps for value in step.results)]
        leaving = [
            value
            for value in values
            if value in owner.returned
            or any(s in graph.needed and s not in steps for s in value.readers)
            or (value.kept and not value.readers)
        ]
        way = Stretch([result], leaving, graph.is_between)
        ones = torch.ones(result.tensor.shape)
        moved = ones + torch.isin(projection.columns(), torch.tensor(spare))
        before, after = way.run({result: ones}, Mode.BARE), way.run({result: moved}, Mode.BARE)
        if all(before[value].nan_to_num().equal(after[value].nan_to_num()) for value in leaving):
            return (
                f"{len(spare)} of the {projection.channels} rows of {matrix_name(projection)} are never used"
            )
    return None


def idle_weights(site: Site) -> list[str]:
    """Those of its owner that reach no result."""
    graph, prefix = site.graph, f"{site.owner.path}.".lstrip(".")
    needed = graph.needed | set(upstream(site.owner.returned))
    used = {name for step in needed for value in step.inputs for name in value.learnt}
    return sorted(name for name in site.occasion.learnt - used if name.startswith(prefix))


def may_await_an_argument(site: Site) -> bool:
    """A second sequence that this call left out may have weights of its own."""
    optional = [name for name, default in parameters_of(site.module).items() if default is None]
    return any(
        name in names("context") or not set(words_of(name)).isdisjoint(names("context_word"))
        for name in optional
    )


def check_waste(site: Site) -> None:
    conventions = site.occasion.conventions
    is_opaque = any(step.name == OPAQUE for step in site.graph.tape.steps)  # such a step reads what it likes
    if (
        is_opaque
        or conventions.get("unused") == "allowed"
        or conventions.get("output_projection") == "unused"
    ):
        return
    summaries = set(
        upstream([v for step in site.discarded if step.reduces for v in step.results if not v.readers])
    )
    lost = [
        s
        for s in site.discarded
        if s.name not in MOVES and s not in summaries and s.results[0].tensor.is_floating_point()
    ]
    if lost:
        cause = f"A result is computed and then thrown away; {OVERRIDE}"
        raise site.breach(f"the result of {lost[-1].name} is never used", cause, lost[::-1])
    if rows := idle_rows(site):
        slices = [
            step
            for vectors in site.roles
            for step in vectors.stretch.having({"slice", "select", "split", "unbind"})
        ]
        raise site.breach(rows, f"It projects channels that nothing reads; {OVERRIDE}", slices)
    prefix = len(f"{site.owner.path}.".lstrip("."))
    idle = [
        n
        for n in idle_weights(site)
        if not set(words_of(n[prefix:])).isdisjoint(names("attention_part_word"))
    ]
    if idle and not may_await_an_argument(site):
        cause = f"It holds a weight that it never applies; {OVERRIDE}"
        raise site.breach(
            f"{idle[0]} never affects the output", cause, [], *lines_of([site.pair.scores.step])[:1]
        )
