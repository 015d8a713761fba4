"""The queries, keys or values at a site, each traced back to the token and the channels that made it."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from attnspec.inside.replay import ACTIVATIONS, MIXERS, NORMS, NOWHERE, Mode, Origins, Stretch, is_a_turn
from attnspec.inside.sites.finding import Graph
from attnspec.inside.sites.products import Projection, Side, product_at
from attnspec.inside.tape import OPAQUE, Call, Step, Value, downstream, upstream

LOUD = 1024.0  # beside which no norm's epsilon shows
SHIFTS = {"constant_pad_nd", "roll", "cat", "overwritten", "cumsum"}  # what a shift may be made of
Stream = list[Projection]  # of one sequence of tokens


def span(labels: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest label along an axis, leaving out NOWHERE unless there is no other."""
    greatest = labels.amax(axis, keepdim=True)
    return labels.where(labels >= 0, greatest).amin(axis), greatest.squeeze(axis)


def varies(labels: Tensor, axis: int) -> Tensor:
    return torch.ne(*span(labels, axis))


def distinct(labels: Tensor) -> Tensor:
    found: Tensor = torch.unique(labels[labels >= 0])
    return found


def count_of(labels: Tensor) -> int:
    """If they are numbered from 0."""
    return int(labels.max()) + 1


def picked(labels: Tensor, places: Tensor) -> Tensor:
    return labels.flatten()[places].where(places >= 0, NOWHERE)


def token_label(rows: Tensor, count: int) -> Tensor:
    """Sequences of different lengths share no label."""
    return (rows + count**2).where(rows >= 0, NOWHERE)


def start_of(value: Value) -> Value:
    """Of a learnt query: the weight itself, or the product that projects it."""
    while value.step and value.step.inputs and not product_at(value.step):
        value = value.step.inputs[0]
    return value


def inputs_of(projection: Projection, owner: Call) -> frozenset[Value]:
    """What the owner was given, of all that a projection's tokens are computed from."""
    steps = upstream([projection.result.value], owner.holds)
    return frozenset(v for step in steps for v in step.inputs if v.live and not owner.holds(v.step))


def heads_of(channels: Tensor) -> Tensor:
    """Vectors that share a channel share a head, and heads are numbered by their first channels."""
    first = span(channels, -1)[0][..., None].expand_as(channels)
    names, places = torch.unique(channels, return_inverse=True)
    lowest = names.scatter_reduce(0, places.flatten(), first.flatten(), "amin")
    starts = span(lowest[places], -1)[0]
    return torch.searchsorted(distinct(starts), starts).where(starts >= 0, NOWHERE)


class Vectors:
    """Its tensors are (N, vectors, width), as the product reads them."""

    def __init__(self, noun: str, side: Side, graph: Graph, owner: Call) -> None:
        self.noun, self.side, self.graph = noun, side, graph
        projections, unprojected = graph.makers(side.value, owner)
        self.projections = sorted(projections, key=lambda one: (-one.tokens, one.step.number))
        self.streams: dict[tuple[int, frozenset[Value]], Stream] = {}  # the longest first
        sources = [one.result.value for one in self.projections] or unprojected or [start_of(side.value)]
        self.stretch = Stretch(sources, [side.value], graph.is_between)
        for one in () if self.stretch.is_routed else self.projections:
            self.streams.setdefault((one.tokens, inputs_of(one, owner)), []).append(one)
        way = upstream([side.value], lambda step: graph.is_between(step) and owner.holds(step))
        self.is_opaque = any(step.name == OPAQUE for step in way)

    @property
    def width(self) -> int:
        return self.side.tensor.shape[-1]

    @cached_property
    def way(self) -> set[Value]:
        """The values that it is computed through, from its projections on."""
        read = {value for step in self.stretch.steps for value in step.inputs}
        return read & self.stretch.values | {self.side.value}

    @property
    def steps(self) -> list[Step]:
        return [*(one.step for one in self.projections), *self.stretch.steps]

    @property
    def norms(self) -> list[Step]:
        return [
            step
            for step in self.stretch.steps
            if step.name in NORMS or (step.reduces and not is_a_turn(step))
        ]

    @property
    def activations(self) -> list[Step]:
        """Not the clamp that keeps a norm from zero."""
        return [step for step in self.stretch.having(ACTIVATIONS) if step.inputs[0].step not in self.norms]

    @property
    def tables(self) -> list[Step]:
        """The steps that multiply it by something that is neither learnt nor one number."""
        products = self.stretch.having({"mul", "div", "addcmul", "bmm", "mm"})
        return [
            s
            for s in products
            if any(not v.learnt and v.tensor.numel() > 1 for v in self.stretch.constants(s))
        ]

    @property
    def table_values(self) -> list[Value]:
        return [value for step in self.tables for value in self.stretch.constants(step)]

    @property
    def after_tables(self) -> list[Step]:
        return downstream([step.results[0] for step in self.tables], set(self.stretch.steps).__contains__)

    @property
    def is_gated(self) -> bool:
        return any(value.live for value in self.table_values)

    @property
    def in_first_stream(self) -> Tensor:
        """(N, vectors): those of its longest sequence."""
        return next(iter(self.channels_by_stream.values())).label.amax(-1) >= 0

    def merged(self, trace: Callable[[Stream], Origins]) -> Origins:
        label = torch.full(self.side.tensor.shape, NOWHERE)
        several = torch.zeros_like(label, dtype=torch.bool)
        for one in map(trace, self.streams.values()):
            label, several = label.where(label >= 0, one.label), several.where(label >= 0, one.several)
        return Origins(label, several)

    def traced(self, labels: dict[Value, Tensor], mode: Mode) -> Origins:
        return self.stretch.trace(labels, mode)[self.side.value].map(self.side.arrange)

    def tokens_under(self, mode: Mode) -> Origins:
        def trace(stream: Stream) -> Origins:
            found = self.traced({one.result.value: one.rows() for one in stream}, mode)
            return Origins(token_label(found.label, stream[0].tokens), found.several)

        return self.merged(trace)

    @cached_property
    def token_origins(self) -> Origins:
        return self.tokens_under(Mode.BARE)

    @cached_property
    def tokens(self) -> Tensor:
        """(N, vectors)"""
        return self.token_origins.label.amax(-1)

    @cached_property
    def is_shifted(self) -> bool:
        """Whether it takes in its neighbours by design: by a convolution, a pool, or a shift."""
        label = self.token_origins.label
        if self.stretch.having(MIXERS) or (label == NOWHERE).all():
            return True
        whole = label.flatten(0, 1)[(label >= 0).all(-1).flatten()]
        offsets = whole - whole[:, :1]
        # Most vectors agree on them, though a roll wraps around at the first token.
        is_steady = len(whole) > 0 and bool((offsets == offsets.mode(0).values).all(1).float().mean() >= 0.5)
        is_blurred = bool(self.token_origins.several.any()) and not self.tables
        return bool(self.stretch.having(SHIFTS)) and (is_blurred or (is_steady and bool(offsets.any())))

    @cached_property
    def channels_by_stream(self) -> dict[Projection, Origins]:
        """Under each stream's first projection, with the numbers that the graph gives its channels."""
        found = {}
        for stream in self.streams.values():
            numbers = [torch.arange(one.channels) + self.graph.first_channel[one] for one in stream]
            starts = [sum(map(len, numbers[:at])) for at in range(len(stream))]
            labels = {
                one.result.value: one.columns() + start for one, start in zip(stream, starts, strict=True)
            }
            origins = self.traced(labels, Mode.BARE)
            found[stream[0]] = Origins(
                picked(torch.cat(numbers), origins.label.clamp(max=sum(map(len, numbers)) - 1)),
                origins.several,
            )
        return found

    @cached_property
    def channel_origins(self) -> Origins:
        return self.merged(lambda stream: self.channels_by_stream[stream[0]])

    @cached_property
    def channels(self) -> set[int]:
        return set(distinct(self.channel_origins.label).tolist())

    @cached_property
    def heads(self) -> Tensor:
        """(N, vectors)"""
        heads = torch.full(self.side.tensor.shape[:2], NOWHERE)
        for origins in self.channels_by_stream.values():
            heads = heads.where(heads >= 0, heads_of(origins.label))
        return heads

    def made_from(self, given: dict[Value, Tensor], mode: Mode) -> Tensor:
        return self.side.arrange(self.stretch.run(given, mode)[self.side.value]).cpu().double()

    def of_equal_tokens(self, seed: int, mode: Mode = Mode.BARE) -> Tensor:
        """What each vector becomes if every token is projected to the same one, less what is added to it."""
        generator = torch.Generator().manual_seed(seed)
        rows = {
            one.result.value: torch.randn(one.channels, generator=generator)[one.columns()]
            for one in self.projections
        }
        return self.made_from(rows, mode) - self.made_from({v: 0 * row for v, row in rows.items()}, mode)

    @cached_property
    def added(self) -> Tensor:
        """What is added to it, other than a learnt offset."""
        return self.made_from({v: torch.zeros_like(v.tensor) for v in self.stretch.sources}, Mode.BARE)

    @cached_property
    def gain(self) -> float:
        """The root mean square of its channels, if those of its projection have 1 and no gain is learnt."""
        generator, mode = torch.Generator().manual_seed(0), Mode.PLAIN | Mode.LINEAR
        noise = {v: torch.randn(v.tensor.shape, generator=generator) for v in self.stretch.sources}
        if self.norms:
            found = self.made_from({v: LOUD * t for v, t in noise.items()}, mode)
        else:
            signs = {v: t.sign() for v, t in noise.items()}
            # Projections that add up, as under LoRA, are one projection, so only the first of them moves.
            for stream in self.streams.values() if self.channel_origins.several.all() else ():
                signs |= {one.result.value: 0 * signs[one.result.value] for one in stream[1:]}
            found = self.made_from(signs, mode) - self.added
        # At its first token, since a temperature may grow with the position.
        is_made = (
            self.tokens == span(self.tokens.flatten(), 0)[0] if (self.tokens >= 0).any() else found.any(-1)
        )
        return float(found[is_made].square().mean().sqrt())
