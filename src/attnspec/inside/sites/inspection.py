"""All the sites of one recorded call, and what each clause makes of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from attnspec.core.errors import Discard, Undecided, Violation
from attnspec.core.reasons import Reason
from attnspec.infer.architecture import is_an_attention_layer, is_named_attention, other_architecture
from attnspec.inside.sites.finding import EXPONENTIALS, Graph
from attnspec.inside.sites.rules.bias import check_bias
from attnspec.inside.sites.rules.form import check_form
from attnspec.inside.sites.rules.frequencies import Rotation, promised
from attnspec.inside.sites.rules.heads import check_heads
from attnspec.inside.sites.rules.positions import rotation_of
from attnspec.inside.sites.rules.scale import scale_of
from attnspec.inside.sites.rules.sources import check_sources
from attnspec.inside.sites.rules.tokens import check_tokens
from attnspec.inside.sites.rules.visibility import check_visibility
from attnspec.inside.sites.rules.waste import check_waste
from attnspec.inside.sites.rules.weights import check_weights
from attnspec.inside.sites.site import Occasion, Site
from attnspec.inside.sites.suspects import masking
from attnspec.inside.tape import Call, Tape, lines_of

# Each rule, with those that its measurement rests on. It is applied only where they hold.
RULES: dict[str, tuple[Callable[..., object], tuple[str, ...]]] = {
    "form": (check_form, ()),
    "sources": (check_sources, ("form",)),
    "tokens": (check_tokens, ("sources",)),
    "heads": (check_heads, ("tokens",)),
    "weights": (check_weights, ("tokens",)),
    "positions": (rotation_of, ("tokens",)),
    "scale": (scale_of, ("weights", "positions")),
    "visibility": (check_visibility, ("weights",)),
    "bias": (check_bias, ("weights",)),
    "waste": (check_waste, ("heads", "scale", "visibility")),
}


def folded(paths: Iterable[str]) -> str:
    """layers.0.attn and layers.1.attn are layers.{0,1}.attn."""
    shapes: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(paths):
        number = re.search(r"(?<![^.])\d+(?![^.])", path)
        shape = f"{path[: number.start()]}\0{path[number.end() :]}" if number else path
        shapes[shape] += [number[0]] if number else []

    def spelt(numbers: list[str]) -> str:
        is_a_run = len(numbers) > 3 and numbers == [str(int(numbers[0]) + at) for at in range(len(numbers))]
        listed = f"{numbers[0]}..{numbers[-1]}" if is_a_run else ",".join(numbers)
        return listed if len(numbers) < 2 else f"{{{listed}}}"

    return ", ".join(shape.replace("\0", spelt(numbers)) for shape, numbers in shapes.items())


def outranks(site: Site, other: Site) -> bool:
    """Of two products that lead to one sum, the other may only add a bias, or serve another sum."""

    def meets_its_values(one: Site) -> bool:
        return bool(one.weighing.made.any()) and not one.k.streams.keys().isdisjoint(one.v.streams)

    if site.pair.mix.step is not other.pair.mix.step:
        return False
    has_only_made = site.weighing.made.any() and not other.weighing.made.any()
    return bool(has_only_made) or (meets_its_values(site) and not meets_its_values(other))


class Inspection:
    def __init__(self, tape: Tape, occasion: Occasion) -> None:
        self.graph, self.occasion = Graph(tape), occasion
        self.outcomes: dict[tuple[str, Site], object] = {}
        self.others: dict[str, Reason] = {}  # the layers that declare another architecture, by path
        for call in tape.calls:
            if call.module and (said := other_architecture(call.module)):
                self.others[call.path] = said
        found = [Site(pair, self.graph, occasion) for pair in self.graph.pairs()]
        soft = {site.owner for site in found if site.pair.between.having(EXPONENTIALS)}
        self.sites = [site for site in found if self.is_attention(site, soft)]
        self.sites = [site for site in self.sites if not any(outranks(other, site) for other in self.sites)]
        for site in self.sites:
            site.siblings = [other for other in self.sites if other.owner is site.owner]

    def is_attention(self, site: Site, with_a_softmax: set[Call]) -> bool:
        pair, lineage = site.pair, list(site.owner.lineage())
        # A declaration excuses only what is no softmax over keys: a `FusedLinearAttention` may be one.
        if any(call.path in self.others for call in lineage) and (
            not pair.normalisers or site.is_over_channels
        ):
            return False
        # Beside a softmax, a bare pair of products serves it, as one that chooses its keys does.
        if not pair.between.having(EXPONENTIALS) and not with_a_softmax.isdisjoint(lineage):
            return False
        if pair.scores.live_sides < 2 and not is_named_attention(site.module):  # a router of experts
            return False
        if self.graph.is_opaque and pair.mix.step not in self.graph.needed:
            return False
        return not any(vectors.is_opaque for vectors in site.roles)

    def unseen(self) -> list[Call]:
        """The layers that are named as attention, and whose projections serve no site."""
        sites = self.sites
        serving = [
            one for site in sites for one in (*site.takers, *(p for v in site.roles for p in v.projections))
        ]
        accounted = {call for one in serving for call in one.step.call.lineage()}
        accounted |= {call for site in sites for call in site.pair.mix.step.call.lineage()}
        owners = {site.owner for site in sites}
        projecting = dict.fromkeys(call for step in self.graph.projections for call in step.call.lineage())
        named = (call for call in projecting if call.module and is_an_attention_layer(call.module))
        return [
            call
            for call in named
            if call not in accounted
            if not any(outer in owners or outer.path in self.others for outer in call.lineage())
        ]

    def caveats(self) -> list[str]:
        """For the parts that say that they are no softmax attention."""
        with_sites = {call.path for site in self.sites for call in site.owner.lineage()}
        without = [path for path in self.others if path not in with_sites]
        outermost = [path for path in without if not any(path.startswith(f"{other}.") for other in without)]
        return [f"its parts {folded(outermost)} were judged by the laws alone"] if outermost else []

    def mask_lines(self) -> list[str]:
        return lines_of(step for site in self.sites for step in masking(site.pair.between))

    def turns_otherwise_at(self, position: int) -> bool:
        """Whether some layer promises other frequencies once a call reaches this far."""
        for site in self.sites:
            if isinstance(rotation := self.outcome("positions", site), Rotation) and rotation.promises:
                near, far = rotation.promises[0], promised(site, rotation.turn, position)
                if not any(one.frequencies.equal(near.frequencies) for one in far):
                    return True
        return False

    def outcome(self, rule: str, site: Site) -> Any:
        """What the rule measured, or else the exception that it ends in."""
        if (rule, site) not in self.outcomes:
            self.outcomes[rule, site] = self.apply(rule, site)
        return self.outcomes[rule, site]

    def holds(self, rule: str, site: Site) -> bool:
        return not isinstance(self.outcome(rule, site), Exception)

    def apply(self, rule: str, site: Site) -> object:
        check, premises = RULES[rule]
        if not all(self.holds(premise, site) for premise in premises):
            return Discard()
        try:
            with torch.no_grad():
                return check(site, self.outcome("positions", site)) if rule == "scale" else check(site)
        except (Violation, Undecided) as ending:
            return ending

    def endings(self, rule: str, sort: type[Exception]) -> list[tuple[Site, Any]]:
        return [(site, one) for site in self.sites if isinstance(one := self.outcome(rule, site), sort)]

    def raise_first(self, rule: str, sort: type[Violation | Undecided]) -> None:
        """It names all the layers that end in the same way."""
        if endings := self.endings(rule, sort):
            evidence = [getattr(one, "evidence", {}) for _, one in endings]
            where = folded(
                site.owner.path
                for (site, _), own in zip(endings, evidence, strict=True)
                if own == evidence[0]
            )
            raise sort(f"in {where}, " * bool(where) + str(endings[0][1]), **evidence[0])

    def require_decided(self, rule: str) -> None:
        self.raise_first(rule, Undecided)

    def require(self, rule: str) -> None:
        self.raise_first(rule, Violation)
        self.require_decided(rule)
        if len(self.endings(rule, Discard)) == len(self.sites):
            raise Discard
