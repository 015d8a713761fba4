"""site.waste: no weight of an attention layer is idle, and no result in it is thrown away."""

import torch

from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import has_word, names
from attnspec.inside.replay import Mode, Stretch
from attnspec.inside.sites.site import Site
from attnspec.inside.sites.suspects import parting
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import CUTS, MOVES, Step, downstream, upstream

ALLOWED = "unused=allowed"


def check_waste(site: Site) -> None:
    # What an opaque step reads is not known.
    if site.graph.is_opaque or site.is_set(ALLOWED) or site.is_set("output_projection=unused"):
        return
    found, cause = "what this line computes is never used", "A result is computed and then thrown away"
    if lost := lost_results(site):
        raise site.breach(found, cause, lost[::-1], unless=ALLOWED)
    if lost := lost_in_its_block(site):
        raise site.breach(found, cause, lost, lines=parting(lost[-1], site.pair.scores.step), unless=ALLOWED)
    if rows := idle_rows(site, site.needed):
        cuts = [step for vectors in site.roles for step in vectors.stretch.having(CUTS)]
        raise site.breach(rows, "It projects channels that nothing reads", cuts, unless=ALLOWED)
    own = [name.removeprefix(site.prefix) for name in idle_weights(site, site.needed)]
    idle = [name for name in own if has_word(name, "attention_part_word")]
    if idle and not may_await_an_argument(site):
        found, cause = f"{idle[0]} never affects the output", "It holds a weight that it never applies"
        lines = lines_that_assign(site.module, idle[0].split(".")[:1])
        raise site.breach(found, cause, [], lines=lines, unless=ALLOWED)


def lost_results(site: Site) -> list[Step]:
    """A statistic, as for a log, is meant to lead nowhere. A lost reshape shows in another clause."""
    ends = [value for step in site.discarded if step.reduces for value in step.results if not value.readers]
    statistics = set(upstream(ends))
    numbers = (step for step in site.discarded if step.results[0].tensor.is_floating_point())
    return [step for step in numbers if step.name not in MOVES - {"flip", "roll"} and step not in statistics]


def lost_in_its_block(site: Site) -> list[Step]:
    """What the module around it computes with weights before it, for nothing, as by a norm."""
    block, first = site.owner.parent, site.pair.scores.step.number
    needed = site.graph.needed | set(upstream(block.returned if block else []))
    before = (step for step in site.graph.tape.steps[:first] if block and block.holds(step))
    weighted = (
        step for step in before if any(v.learnt for v in step.inputs) and any(v.live for v in step.inputs)
    )
    return [step for step in weighted if step not in needed and not site.owner.holds(step)]


def idle_rows(site: Site, needed: set[Step]) -> str | None:
    """The channels of a projection that no site reads, if none of the `needed` steps does either."""
    graph, roles = site.graph, [vectors for one in site.siblings for vectors in one.roles]
    read = set().union(*(vectors.channels for vectors in roles))
    feeding = dict.fromkeys(one for vectors in roles for stream in vectors.streams.values() for one in stream)
    for projection in feeding:
        spare = [at for at in range(projection.channels) if graph.first_channel[projection] + at not in read]
        if not spare:
            continue
        result = projection.result.value
        steps = downstream([result], lambda step: graph.is_between(step) and site.owner.holds(step))
        values = [result, *(value for step in steps if step in needed for value in step.results)]
        leaving = [
            v
            for v in values
            if v in site.owner.returned[:1] or not needed.isdisjoint(set(v.readers) - set(steps))
        ]
        way, mode = Stretch([result], leaving, graph.is_between), Mode.PLAIN | Mode.LINEAR
        start, move = torch.randn(2, *result.tensor.shape, generator=torch.Generator().manual_seed(0))
        moved = start + move * torch.isin(projection.columns(), torch.tensor(spare))
        before, after = way.run({result: start}, mode), way.run({result: moved}, mode)
        if all(before[value].nan_to_num().equal(after[value].nan_to_num()) for value in leaving):
            return f"{len(spare)} of the {projection.channels} rows of {projection.name} are never used"
    return None


def idle_weights(site: Site, needed: set[Step]) -> list[str]:
    """Those of its owner that none of the `needed` steps reads."""
    used = {name for step in needed for value in step.inputs for name in value.learnt}
    return sorted(name for name in site.occasion.learnt - used if name.startswith(site.prefix))


def may_await_an_argument(site: Site) -> bool:
    """A second sequence that this call left out may have weights of its own."""
    if any(len(one.k.streams) > 1 for one in site.siblings):
        return False
    optional = [name for name, default in parameters_of(site.module).items() if default is None]
    return any(name in names("context") or has_word(name, "context_word") for name in optional)
