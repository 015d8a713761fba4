"""Matrix products on a tape, in one form however they were written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from attnspec.inside.tape import Step, Value

Arrange = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Side:
    """A value, and the way to read any tensor of its shape as a batch of matrices."""

    value: Value
    arrange: Arrange

    @property
    def tensor(self) -> Tensor:
        return self.arrange(self.value.tensor)

    def places(self) -> Tensor:
        """In the value's own shape, the place of each element among the arranged ones."""
        shape = self.value.tensor.shape
        return self.arrange(torch.arange(shape.numel()).view(shape)).flatten().argsort().view(shape)

    def transposed(self) -> "Side":
        return Side(self.value, lambda tensor: self.arrange(tensor).mT)


@dataclass(frozen=True, eq=False)
class Product:
    """result (N, M, P) = left (N, M, K) · right (N, P, K)ᵀ"""

    step: Step
    left: Side
    right: Side
    result: Side

    @property
    def live_sides(self) -> int:
        return self.left.value.live + self.right.value.live

    def flipped(self) -> "Product":
        return Product(self.step, self.right, self.left, self.result.transposed())


def as_batch(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 3 else tensor[None]


def product_at(step: Step) -> Product | None:
    if step.name in ("mm", "bmm", "addmm"):
        left, right, result = (Side(value, as_batch) for value in (*step.inputs[-2:], step.results[0]))
        return Product(step, left, right.transposed(), result)
    factors = step.inputs[0].step if step.name == "sum" and len(step.args) > 1 else None
    if factors and factors.name == "mul" and sum(value.live for value in factors.inputs) == 2:
        return broadcast_product(step, factors)
    return None


def broadcast_product(total: Step, factors: Step) -> Product | None:
    """A sum along one axis of two tensors that broadcast against each other."""
    whole = factors.results[0].tensor.shape
    left, right = ((1,) * (len(whole) - v.tensor.ndim) + tuple(v.tensor.shape) for v in factors.inputs)
    if len(summed := [axis % len(whole) for axis in total.args[1] or ()]) != 1 or left == right:
        return None
    others = [axis for axis in range(len(whole)) if axis not in summed]
    batch = [axis for axis in others if left[axis] == right[axis]]
    rows, columns = (
        [axis for axis in others if a[axis] > b[axis]] for a, b in ((left, right), (right, left))
    )
    if not (rows and columns) or left[summed[0]] != right[summed[0]]:
        return None

    def arranged(shape: tuple[int, ...], first: list[int], second: list[int], tensor: Tensor) -> Tensor:
        sizes = [torch.Size(whole[axis] for axis in axes).numel() for axes in (batch, first, second)]
        return tensor.reshape(shape).permute(*batch, *rows, *columns, *summed).reshape(sizes)

    reduced = tuple(1 if axis in summed else size for axis, size in enumerate(whole))
    return Product(
        total,
        Side(factors.inputs[0], partial(arranged, left, rows, summed)),
        Side(factors.inputs[1], partial(arranged, right, columns, summed)),
        Side(total.results[0], partial(arranged, reduced, rows, columns)),
    )


@dataclass(frozen=True, eq=False)
class Projection:
    """A product of tokens with weights. Each side has a row for each token, and a column for each channel."""

    step: Step
    given: Side | None  # None if a row reads several tokens, as under a wide kernel
    result: Side
    weights: Value

    @property
    def name(self) -> str:
        return min(self.weights.learnt, default="its projection")

    @property
    def matrix(self) -> tuple[int, int]:
        """The same for two projections by the same weights."""
        return self.weights.tensor.data_ptr(), self.channels

    @property
    def tokens(self) -> int:
        return len(self.result.tensor)

    @property
    def channels(self) -> int:
        return self.result.tensor.shape[1]

    def rows(self) -> Tensor:
        return self.result.places() // self.channels

    def columns(self) -> Tensor:
        return self.result.places() % self.channels


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(0, -2)


def projection_at(step: Step) -> Projection | None:
    if step.name == "convolution":
        (tokens, kernel, *_), result = step.inputs, step.results[0]
        is_pointwise = kernel.tensor.shape[2:].numel() == 1
        if not tokens.live or (step.args[-1] > 1 and not is_pointwise):  # in groups, it only mixes neighbours
            return None
        keeps_tokens = is_pointwise and tokens.tensor.shape[2:] == result.tensor.shape[2:]
        given = Side(tokens, channels_last) if keeps_tokens else None
        return Projection(step, given, Side(result, channels_last), kernel)
    product = product_at(step)
    if product is None or product.live_sides != 1:
        return None
    product = product if product.left.value.live else product.flipped()
    matrices = product.right.tensor
    if not product.right.value.learnt:
        return None
    is_shared = len(matrices) == 1 or matrices[0].equal(matrices[-1])

    def by_token(side: Side) -> Side:
        """Either the batch holds more tokens, or it holds a matrix for each head."""
        return Side(side.value, lambda tensor: joined(side.arrange(tensor)))

    def joined(batch: Tensor) -> Tensor:
        return batch.flatten(0, 1) if is_shared else batch.transpose(0, 1).flatten(1)

    return Projection(step, by_token(product.left), by_token(product.result), product.right.value)
