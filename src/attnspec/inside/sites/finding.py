"""Finds the pairs of products on a tape that are attention: scores, then weights, then a sum of values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from attnspec.inside.replay import SOFTMAXES, Stretch
from attnspec.inside.sites.products import Product, Projection, product_at, projection_at
from attnspec.inside.tape import OPAQUE, Call, Step, Tape, Value, downstream, in_order, upstream

EXPONENTIALS = {*SOFTMAXES, "exp", "exp2"}
MAXIMA = ("amax", "max")


@dataclass(frozen=True, eq=False)
class Pair:
    scores: Product
    mix: Product  # its left side holds the weights, and its right side the values
    between: Stretch

    @property
    def normalisers(self) -> list[Step]:
        return self.between.having({*SOFTMAXES, "sum", "logsumexp", "log_softmax"})


class Graph:
    """A tape, with its products."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.is_opaque = any(step.name == OPAQUE for step in tape.steps)
        self.projections = {step: one for step in tape.steps if (one := projection_at(step))}
        products = (product_at(step) for step in tape.steps)
        # The rows of weights are numbered in a row. A matrix that is applied twice keeps its numbers.
        widths = {one.matrix: one.channels for one in self.projections.values()}
        firsts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        self.first_channel = {one: firsts[one.matrix] for one in self.projections.values()}
        self.products = {one.step: one for one in products if one and one.live_sides == 2}

    def is_between(self, step: Step) -> bool:
        """Whether it lies between products, rather than being one."""
        return step not in self.projections and step not in self.products

    @cached_property
    def serving(self) -> set[Step]:
        """The steps that the first result of the pass is computed by."""
        return set(upstream(self.tape.calls[0].returned[:1]))

    @cached_property
    def needed(self) -> set[Step]:
        """The steps whose results are returned, kept, or asked a question in Python."""
        kept = [value for step in self.tape.steps for value in step.results if value.kept and value.live]
        asked = [value for step in self.tape.steps if not step.results for value in step.inputs]
        return set(upstream([*self.tape.calls[0].returned, *kept, *asked]))

    def makers(self, value: Value, call: Call) -> tuple[list[Projection], list[Value]]:
        """The nearest projections in the call that a value comes from, and what reaches it past them."""
        path = set(upstream([value], lambda s: self.is_between(s) and call.holds(s) and s.results[0].live))
        ends = dict.fromkeys(
            v for v in (value, *(v for s in in_order(path) for v in s.inputs)) if v.step not in path
        )
        projections = [
            self.projections[v.step] for v in ends if v.step in self.projections and call.holds(v.step)
        ]
        projected = {one.result.value for one in projections}
        return projections, [end for end in ends if end.live and end not in projected]

    def takers(self, value: Value) -> list[Projection]:
        """The nearest projections that read a value."""
        values = [
            value,
            *(result for step in downstream([value], self.is_between) for result in step.results),
        ]
        steps = {step for one in values for step in one.readers if step in self.projections}
        return [self.projections[step] for step in in_order(steps)]

    def owner(self, pair: Pair) -> Call:
        """The innermost module that projects the keys or values and attends with them."""
        around = [call for call in pair.mix.step.call.lineage() if call.holds(pair.scores.step)]
        operands = (pair.scores.left.value, pair.scores.right.value, pair.mix.right.value)
        return next((call for call in around if any(self.makers(v, call)[0] for v in operands)), around[0])

    def pairs(self) -> list[Pair]:
        """Those with a softmax, and then any others among the products that are left."""
        found = [
            pair
            for one in self.products.values()
            for mix in (one, one.flipped())
            for pair in self.ending_in(mix)
        ]
        soft = [pair for pair in found if pair.between.having(EXPONENTIALS)]
        taken = {product.step for pair in soft for product in (pair.scores, pair.mix)}
        hard = [pair for pair in found if taken.isdisjoint((pair.scores.step, pair.mix.step))]
        return sorted(soft + hard, key=lambda pair: pair.mix.step.number)

    def ending_in(self, mix: Product) -> Iterator[Pair]:
        weights = mix.left.value

        def mixes_heads(step: Step) -> bool:
            one = self.projections.get(step)
            sizes = {side.value.tensor.numel() for side in (one.given, one.result) if side} if one else set()
            return bool(one and sizes == {weights.tensor.numel()} and one.channels <= len(mix.left.tensor))

        def enter(step: Step) -> bool:
            """A choice of keys is a mask, whatever product it was made by."""
            is_a_number = step.results[0].tensor.is_floating_point() and step.name not in ("topk", "sort")
            return step.results[0].live and is_a_number and (self.is_between(step) or mixes_heads(step))

        # A running maximum may come from the scores of other keys.
        path = upstream([weights], lambda step: enter(step) and not (step.reduces and step.name in MAXIMA))
        if any(step.name == OPAQUE for step in path):
            return
        ends = in_order(
            {v.step for v in (weights, *(v for s in path for v in s.inputs)) if v.step} - set(path)
        )
        scores = [self.products[step] for step in ends if step in self.products]
        # A learnt query is no token, so its product looks like a projection with a matrix for each head.
        learnt = [product_at(step) for step in ends if step in self.projections and step.name == "bmm"]
        for product in scores or filter(None, learnt):
            between = Stretch([product.result.value], [weights], enter)
            is_plain = bool(scores) and not any(map(mixes_heads, between.steps))
            if is_plain or between.having(EXPONENTIALS):
                yield Pair(product, mix, between)
