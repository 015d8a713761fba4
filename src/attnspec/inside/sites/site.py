"""One site of attention, with all that the clauses read of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from attnspec.core.errors import Undecided, Violation
from attnspec.inside.replay import NOWHERE, Stretch
from attnspec.inside.sites.finding import EXPONENTIALS, Graph, Pair
from attnspec.inside.sites.products import Projection
from attnspec.inside.sites.suspects import COPIES, parting
from attnspec.inside.sites.vectors import Vectors, picked, varies
from attnspec.inside.sites.weighing import Weighing
from attnspec.inside.tape import Step, downstream, lines_of, upstream

OTHER = "To judge it by the laws alone, pass --set architecture=other"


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

    @property
    def width(self) -> int:
        """Of a head. Several products may add up to its scores, as under latent attention."""
        size = self.pair.mix.left.value.tensor.numel()
        parts = [one for one in self.siblings if one.pair.mix.step is self.pair.mix.step]
        added = [one.q.width for one in parts if one.pair.scores.result.value.tensor.numel() == size]
        return sum(added) or self.q.width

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
        if self.merging.is_routed or not self.takers:
            return {}
        heads, found = self.pair.mix.result, {}
        origins, shape = self.merging.trace({heads.value: heads.places()}), heads.tensor.shape
        token, head = (self.of_rows(one)[..., None].expand(shape) for one in (self.q.tokens, self.q.heads))
        channel = self.v.channel_origins.label.amax(1, keepdim=True).expand(shape)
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
        used = upstream([*self.owner.returned, self.pair.mix.result.value])
        calls = {(step.lines, step.origin) for step in used}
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
        later = self.graph.tape.steps[step.number :]
        back = next((one for one in later if one.call is self.owner or not self.owner.holds(one)), step)
        return parting(step, back) if step.call is not self.owner else []

    def dropping(self) -> list[str]:
        """The lines at which a result was last thrown away: where it was left, and where it was made."""
        ends = [step for step in self.discarded if not any(value.readers for value in step.results)]
        for last in reversed([step for step in ends if step.name not in COPIES]):
            later = (step for step in self.graph.tape.steps[last.number :] if step in self.needed)
            return [*parting(last, next(later, last)), *last.lines[:1]]
        return []

    def is_set(self, setting: str) -> bool:
        name, _, value = setting.partition("=")
        return self.occasion.conventions.get(name) == value

    def breach(
        self, found: str, cause: str, suspects: Iterable[Step], *, lines: Sequence[str] = (), unless: str = ""
    ) -> Violation:
        """Short of `lines` that are known, a result that is thrown away is the likeliest reason."""
        location = [*lines[:3], *self.dropping(), *lines, *lines_of([*suspects] or [self.pair.scores.step])]
        cause += f"; if that is intended, pass --set {unless}" * bool(unless)
        return Violation(found, diagnosis=f"{cause.rstrip('.')}.", location=list(dict.fromkeys(location)))


def not_understood(why: str) -> Undecided:
    return Undecided(f"{why}. {OTHER}")
