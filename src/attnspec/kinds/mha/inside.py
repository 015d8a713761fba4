"""What a module's sites say about the whole: whether it owes causality, and what else mixes its tokens."""

import torch

from attnspec.core.reasons import Reason, by_declaration, by_fit
from attnspec.infer.declarations import named_as
from attnspec.infer.signatures import parameters_of
from attnspec.inside.modules import ON_CUDNN
from attnspec.inside.replay import MIXERS, Stretch
from attnspec.inside.sites.inspection import Inspection
from attnspec.inside.sites.sight import sight_of
from attnspec.inside.tape import Step, Value

MOST_SHIFTED = 3  # tokens that one reaches through a shift, itself among them


def causality_of(inspection: Inspection) -> Reason | None:
    """A block whose only attention is causal owes causality, whatever its other parts let through."""
    if len({site.owner for site in inspection.sites}) != 1 or not (site := inspection.sites[0]).owner.path:
        return None
    can_be_asked = any("mask" in name or "causal" in name for name in parameters_of(site.module))
    if not can_be_asked and (name := named_as(site.module, "causal")):
        return by_declaration(f"its part {site.owner.path}, by {name.text},")
    sight = sight_of(site) if inspection.holds("weights", site) else None
    return (
        by_fit("the attention inside it")
        if sight and sight.is_a_band and sight.reach[1] == 0 < sight.reach[0]
        else None
    )


def other_mixer(inspection: Inspection, tokens: int) -> Step | None:
    """The first step through which one of so many tokens reaches many others, past all that was found.

    Convolutions, pools, recurrent layers and parts that declare another architecture mix by design.
    """
    root = inspection.graph.tape.calls[0]
    mixes = {product.step for site in inspection.sites for product in (site.pair.scores, site.pair.mix)}

    def is_unknown(step: Step) -> bool:
        by_design = any(
            isinstance(call.module, ON_CUDNN) or call.path in inspection.others
            for call in step.call.lineage()
        )
        mixes_by_design = by_design or step.name in (*MIXERS, "native_group_norm")
        return step not in mixes and (not mixes_by_design or is_pointwise(step))

    def is_pointwise(step: Step) -> bool:
        projection = inspection.graph.projections.get(step)
        return step.name == "convolution" and bool(projection and projection.given)

    given = inspection.graph.tape.given[0]
    stretch = Stretch([given], root.returned[:1], is_unknown)
    moved = given.tensor.clone(memory_format=torch.contiguous_format)
    moved.view(-1)[0] += 2**-6  # enough to show, and too little to change a token's experts
    before, after = stretch.run({given: given.tensor}), stretch.run({given: moved})

    def is_spread(value: Value) -> bool:
        changed = ~torch.isclose(before[value], after[value], rtol=2**-16, atol=2**-20, equal_nan=True)
        return int(changed.sum()) * tokens > MOST_SHIFTED * changed.numel()

    if not (stretch.steps and is_spread(root.returned[0])):
        return None
    return next(step for step in stretch.steps if is_spread(step.results[0]))
