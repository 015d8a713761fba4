"""One site of attention, with all that the clauses read of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from attnspec.core.errors import Violation
from attnspec.inside.replay import NOWHERE, Stretch
from attnspec.inside.sites.finding import EXPONENTIALS, Graph, Pair
from attnspec.inside.sites.products import Projection
from attnspec.inside.sites.vectors import Vectors, picked, varies
from attnspec.inside.sites.weighing import Weighing
from attnspec.inside.tape import Step, downstream, lines_of, upstream

COPIES = ("clone", "to_copy", "expand")


@dataclass(frozen=True, kw_only=True)
class Occasion:
    """What the audit knows of the call that was recorded."""

    root: nn.Module
    learnt: frozenset[str]  # the names of its weights
    settings: Mapping[str, str]
    conventions: Mapping[str, str]  # those that are pinned
    scale: float | None = None  # the user's
    table_roundoff: float = 0.0  # of the dtype in which the module came
    is_decoder: bool = False  # so each layer is causal
    on_a_line: bool = True  # the tokens are a sequence, as far as the call shows
    masked: bool = False  # the call hides keys, or adds a bias
    positions: Tensor | None = None  # (L,), if the call gives them
    gives_tables: bool = False  # the call brings the rotary angles, so the module's own base does not apply
    frequencies: Tensor | None = None  # of those, if the audit made them


@dataclass(frozen=True)
class Joined:
    """The heads as a projection reads them, (tokens, channels), with where each element comes from."""

    token: Tensor  # of its query
    head: Tensor
    channel: Tensor  # of the values' projection


class Site:
    def __init__(self, pair: Pair, graph: Graph, occasion: Occasion) -> None:
        self.pair, self.graph, self.occasion = pair, graph, occasion
        self.owner = graph.owner(pair)
        self.siblings: list[Site] = [self]  # all the sites of this call of its owner

    @property
    def module(self) -> nn.Module:
        return self.owner.module or self.occasion.root

    @cached_property
    def weighing(self) -> Weighing:
        return Weighing(self.pair)

    @cached_property
    def q(self) -> Vectors:
        return Vectors("queries", self.weighing.scores.left, self.graph, self.owner)

    @cached_property
    def k(self) -> Vectors:
        return Vectors("keys", self.weighing.scores.right, self.graph, self.owner)

    @cached_property
    def v(self) -> Vectors:
        return Vectors("values", self.pair.mix.right.transposed(), self.graph, self.owner)

    @property
    def roles(self) -> tuple[Vectors, Vectors, Vectors]:
        return self.q, self.k, self.v

    @cached_property
    def takers(self) -> list[Projection]:
        """The projections that read its heads."""
        return [one for one in self.graph.takers(self.pair.mix.result.value) if one.given]

    @cached_property
    def merging(self) -> Stretch:
        targets = [one.given.value for one in self.takers if one.given]
        return Stretch([self.pair.mix.result.value], targets, self.graph.is_between)

    @cached_property
    def joined(self) -> dict[Projection, Joined]:
        heads, found = self.pair.mix.result, {}
        if self.merging.is_routed:
            return {}
        origins = self.merging.trace({heads.value: heads.places()}) if self.takers else {}
        token, head = (
            self.of_rows(one)[..., None].expand(heads.tensor.shape) for one in (self.q.tokens, self.q.heads)
        )
        channel = self.v.channel_origins.label.amax(1, keepdim=True).expand(heads.tensor.shape)
        for taker in self.takers:
            assert taker.given
            origin = origins[taker.given.value].map(taker.given.arrange)
            places = origin.label.where(~origin.several, NOWHERE)  # as where one head is taken from another
            found[taker] = Joined(*(picked(labels, places) for labels in (token, head, channel)))
        return found

    def of_rows(self, labels: Tensor) -> Tensor:
        """(N, M): a label of each query vector, for each row of weights."""
        return picked(labels, self.weighing.query.amax(-1))

    def of_keys(self, labels: Tensor) -> Tensor:
        """(N, M, S): a label of each key vector, for each weight."""
        return picked(labels, self.weighing.key)

    @cached_property
    def is_self_attention(self) -> bool:
        return not self.q.streams.keys().isdisjoint(self.k.streams)

    @cached_property
    def is_over_channels(self) -> bool:
        """Whether its first product sums over the tokens, as linear and cross-covariance attention do."""

        def runs_along_tokens(one: Vectors) -> bool:
            return bool(
                varies(one.token_origins.label, -1).all() and not varies(one.channel_origins.label, -1).any()
            )

        return runs_along_tokens(self.q) and runs_along_tokens(self.k)

    @cached_property
    def own_key(self) -> Tensor:
        """(N, M): for each row, the column of its own token, or NOWHERE."""
        query, values = self.of_rows(self.q.tokens)[..., None], self.v.tokens[:, None]
        same = (query == values) & (query >= 0) & self.is_self_attention
        return same.byte().argmax(-1).where(same.sum(-1) == 1, NOWHERE)

    @property
    def prefix(self) -> str:
        """Of the names of its owner's weights."""
        return f"{self.owner.path}.".lstrip(".")

    @cached_property
    def needed(self) -> set[Step]:
        return self.graph.needed | set(upstream(self.owner.returned))

    @cached_property
    def discarded(self) -> list[Step]:
        """The steps of its owner that work on the tokens for nothing, other than on its weights."""
        # Among the steps of one call, torch's own functions leave spare pieces.
        calls = {
            (step.lines, step.origin) for step in upstream([*self.owner.returned, self.pair.mix.result.value])
        }
        mixes = {site.pair.mix.step for site in self.siblings}
        weights = [step.results[0] for one in self.siblings for step in one.pair.between.having(EXPONENTIALS)]
        for_display = set(downstream(weights, lambda step: step not in mixes))
        steps = (step for step in self.graph.tape.steps if self.owner.holds(step) and step.results)
        unneeded = (step for step in steps if step.results[0].live and step not in self.needed)
        return [
            step for step in unneeded if step not in for_display and (step.lines, step.origin) not in calls
        ]

    def own_line(self, step: Step) -> list[str]:
        """The line from which its owner called the part that ran a step, if a part did."""
        later = (
            one
            for one in self.graph.tape.steps[step.number :]
            if one.call is self.owner or not self.owner.holds(one)
        )
        return parting(step, next(later, step)) if step.call is not self.owner else []

    def breach(
        self, found: str, cause: str, suspects: Iterable[Step], *, lines: Sequence[str] = ()
    ) -> Violation:
        """A result that is thrown away is the likeliest reason for anything but a confusion of roles."""
        dropped: list[str] = []
        ends = [step for step in self.discarded if not any(value.readers for value in step.results)]
        for last in [step for step in ends if step.name not in COPIES][-1:]:
            following = next(
                (step for step in self.graph.tape.steps[last.number :] if step in self.needed), last
            )
            dropped = [*parting(last, following), *last.lines[:1]]
        location = [*lines[:3], *dropped, *lines, *lines_of(suspects)]
        return Violation(found, diagnosis=cause, location=list(dict.fromkeys(location)))


def parting(step: Step, later: Step) -> list[str]:
    """The outermost line of a step that a later one is no longer under."""
    pairs = zip(reversed(step.lines), [*reversed(later.lines), *[""] * len(step.lines)], strict=False)
    return [own for own, other in pairs if own != other][:1]


def regroups(step: Step) -> bool:
    """Whether it is a reshape that neither only splits axes nor only joins them."""
    if step.name not in ("view", "unsafe_view"):
        return False
    before, after = (
        set(torch.tensor([1, *v.tensor.shape]).cumprod(0).tolist()) for v in (step.inputs[0], step.results[0])
    )
    return not (before <= after or after <= before)


def reshapes(steps: Iterable[Step]) -> list[Step]:
    """The steps that move elements, those that most often do so by mistake first."""
    moving = [step for step in steps if not step.pointwise and step.name not in COPIES]
    return sorted(
        moving,
        key=lambda step: (not regroups(step), step.name not in ("transpose", "permute", "cat", "roll")),
    )
