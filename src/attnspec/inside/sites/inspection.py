"""All the sites of one recorded call, and what each clause makes of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from attnspec.core.errors import Discard, Undecided, Violation
from attnspec.core.reasons import Reason
from attnspec.infer.architecture import is_an_attention_layer, is_named_attention, other_architecture
from attnspec.inside.sites import heads, positions, scale, sight, softmax, sources, tokens, waste
from attnspec.inside.sites.finding import EXPONENTIALS, Graph
from attnspec.inside.sites.site import Occasion, Site
from attnspec.inside.tape import Call, Tape

OTHER = "To judge it by the laws alone, pass --set architecture=other"
# Each clause is judged where those that its measurement rests on hold.
PREMISES = {
    "form": (),
    "sources": ("form",),
    "tokens": ("sources",),
    "heads": ("tokens",),
    "weights": ("tokens",),
    "positions": ("tokens",),
    "scale": ("weights", "positions"),
    "visibility": ("weights",),
    "bias": ("weights",),
    "waste": ("heads", "scale", "visibility"),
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


class Inspection:
    def __init__(self, tape: Tape, occasion: Occasion) -> None:
        self.graph, self.occasion = Graph(tape), occasion
        self.outcomes: dict[tuple[str, Site], object] = {}
        self.others: dict[str, Reason] = {}  # the layers that declare another architecture, by path
        for call in tape.calls:
            if call.module and (said := other_architecture(call.module)):
                self.others[call.path] = said
        found = [Site(pair, self.graph, occasion) for pair in self.graph.pairs()]
        soft = {site.owner for site in found if softmax.normalisers(site)}
        # Beside a softmax, a bare pair of products serves it, as one that chooses its keys does.
        found = [
            s for s in found if s.pair.between.having(EXPONENTIALS) or soft.isdisjoint(s.owner.lineage())
        ]
        self.sites = [site for site in found if self.is_attention(site)]
        for site in self.sites:
            site.siblings = [other for other in self.sites if other.owner is site.owner]

    def is_attention(self, site: Site) -> bool:
        """A declaration excuses only what is no softmax: a `FusedLinearAttention` may be one."""
        says_otherwise = any(call.path in self.others for call in site.owner.lineage())
        if says_otherwise and (not softmax.normalisers(site) or site.is_over_channels):
            return False
        if site.pair.scores.live_sides < 2 and not is_named_attention(site.module):  # a router of experts
            return False
        return not any(vectors.is_opaque for vectors in site.roles)

    def unseen(self) -> list[Call]:
        """The innermost layers that are named as attention and project tokens, but in which none was found."""
        accounted = {call for site in self.sites for call in site.pair.mix.step.call.lineage()}
        owners = {site.owner for site in self.sites}
        projecting = defaultdict(set)
        for step, projection in self.graph.projections.items():
            for call in step.call.lineage():
                projecting[call].add(projection)
        used = {
            one
            for site in self.sites
            for one in (*site.takers, *(p for v in site.roles for p in v.projections))
        }
        calls = [
            call
            for call in self.graph.tape.calls
            if call.module and is_an_attention_layer(call.module) and call not in accounted
            if projecting[call] and used.isdisjoint(projecting[call])
            if not any(outer in owners or outer.path in self.others for outer in call.lineage())
        ]
        return [
            call
            for call in calls
            if not any(other is not call and call in other.lineage() for other in calls)
        ]

    def caveats(self) -> list[str]:
        outermost = [
            path for path in self.others if not any(path.startswith(f"{other}.") for other in self.others)
        ]
        without = [
            p
            for p in outermost
            if p and not any(f"{site.owner.path}.".startswith(f"{p}.") for site in self.sites)
        ]
        return [
            f"its parts {folded(without)} say that they are no softmax attention, and were judged by the laws alone"
        ] * bool(without)

    def turns_otherwise_at(self, position: int) -> bool:
        """Whether some layer promises other frequencies once a call reaches this far."""
        for site in self.sites:
            rotation = self.outcome("positions", site)
            if isinstance(rotation, positions.Rotation) and rotation.promises:
                far = positions.readings(site, rotation.turn, position)
                if not any(one.frequencies.equal(rotation.promises[0].frequencies) for one in far):
                    return True
        return False

    def outcome(self, rule: str, site: Site) -> Any:
        """What the rule measured, or else the exception that it ends in."""
        if (rule, site) not in self.outcomes:
            is_founded = not any(isinstance(self.outcome(one, site), Exception) for one in PREMISES[rule])
            try:
                with torch.no_grad():
                    self.outcomes[rule, site] = self.apply(rule, site) if is_founded else Discard()
            except (Violation, Undecided) as ending:
                self.outcomes[rule, site] = ending
        return self.outcomes[rule, site]

    def apply(self, rule: str, site: Site) -> object:
        if rule == "scale":
            return scale.scale_of(site, self.outcome("positions", site))
        return RULES[rule](site)

    def endings(self, rule: str, sort: type[Exception]) -> Iterator[tuple[Site, Any]]:
        return ((site, one) for site in self.sites if isinstance(one := self.outcome(rule, site), sort))

    def raise_first(self, rule: str, sort: type[Violation | Undecided]) -> None:
        """It names all the layers that end in the same way."""
        if endings := list(self.endings(rule, sort)):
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
        if len(list(self.endings(rule, Discard))) == len(self.sites):
            raise Discard


RULES: dict[str, Callable[[Site], object]] = {
    "form": softmax.check_form,
    "sources": sources.check_sources,
    "tokens": tokens.check_tokens,
    "heads": heads.check_heads,
    "weights": softmax.check_weights,
    "positions": positions.rotation_of,
    "visibility": sight.check_visibility,
    "bias": sight.check_bias,
    "waste": waste.check_waste,
}
