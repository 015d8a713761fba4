"""Where a module may keep its projections. A place is a tensor of indices into all its parameters."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations, product

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnspec.inside.weights import weights_of
from attnspec.kinds.mha.oracle import Weights

Places = dict[str, Tensor]  # with the keys and shapes of `Weights`
ABSENT = -1  # indexes a spare zero after the last parameter
# Ways to read a parameter as (outputs, inputs): as nn.Linear, as GPT-2 or (H, E, D), and as einsum weights.
READINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda p: p.flatten(1),
    lambda p: p.mT.flatten(0, -2),
    lambda p: p.flatten(0, -2),
    lambda p: p.flatten(1).T,
    lambda p: p.flatten(0, -2).T,
)


def flattened(tensors: list[Tensor]) -> Tensor:
    dtype = tensors[0].dtype if tensors else None
    return torch.cat([*(t.detach().cpu().flatten() for t in tensors), torch.zeros(1, dtype=dtype)])


def write(module: nn.Module, values: Tensor) -> None:
    parameters = list(weights_of(module).values())
    with torch.no_grad():
        for parameter, part in zip(
            parameters, values[:-1].split_with_sizes([p.numel() for p in parameters]), strict=True
        ):
            parameter.copy_(part.view_as(parameter).to(parameter.dtype))  # a device may lack float64


def indices_of(module: nn.Module) -> dict[str, Tensor]:
    found, start = {}, 0
    for name, parameter in weights_of(module).items():
        found[name] = torch.arange(start, start := start + parameter.numel()).view(parameter.shape)
    return found


def is_matrix(parameter: Tensor) -> bool:
    return sum(size > 1 for size in parameter.shape) > 1


def matrices_of(module: nn.Module) -> list[Tensor]:
    return list(filter(is_matrix, weights_of(module).values()))


def lazy_widths(module: nn.Module) -> list[int]:
    """The output width of each layer that awaits its first call."""
    lazy = (part for part in module.modules() if any(map(is_lazy, part.parameters(recurse=False))))
    return [
        width for part in lazy if (width := vars(part).get("out_features") or vars(part).get("out_channels"))
    ]


def matrices_in(module: nn.Module) -> int:
    return len(matrices_of(module)) + len(lazy_widths(module))


def read(values: Tensor, places: Places) -> Weights:
    return {role: values[place] for role, place in places.items()}


@dataclass(frozen=True)
class Stack:
    """One reading of the parameters: all the input projections' rows in order, and the output projection."""

    rows: Tensor  # (N, widest input)
    biases: Tensor  # (N,)
    last: Places  # "o" and "o bias", if there are any

    def places(self, rows: Mapping[str, Tensor], widths: Mapping[str, int]) -> Places:
        matrices = {role: self.rows[chosen, : widths[role]].T for role, chosen in rows.items()}
        return matrices | {f"{role} bias": self.biases[chosen] for role, chosen in rows.items()} | self.last


def bias_of(name: str, rows: int, indices: Mapping[str, Tensor]) -> Tensor:
    """The parameter that goes with a matrix. The output clause confirms that it acts as its bias."""
    parent, dot, own = name.rpartition(".")
    for guess in (own.replace("weight", "bias"), own.replace("w", "b", 1), own.replace("W", "b", 1)):
        if guess != own and (bias := indices.get(parent + dot + guess)) is not None and bias.numel() == rows:
            return bias.flatten()
    return torch.full((rows,), ABSENT)


def stacks(indices: Mapping[str, Tensor], live: list[str], widths: set[int], out: int) -> Iterator[Stack]:
    """Every reading in which the `live` matrices take tokens of these widths, and give `out` channels."""
    readings = READINGS if any(indices[name].ndim > 2 for name in live) else READINGS[:2]
    for output, reading in product([*reversed(live), None], readings):
        matrices = {name: reading(indices[name]) for name in live if name != output}
        if not matrices or any(matrix.shape[1] not in widths for matrix in matrices.values()):
            continue
        padded = [
            nn.functional.pad(m, (0, max(widths) - m.shape[1]), value=ABSENT) for m in matrices.values()
        ]
        biases = torch.cat([bias_of(name, len(matrix), indices) for name, matrix in matrices.items()])
        if output is None:
            yield Stack(torch.cat(padded), biases, {})
            continue
        for last in (reading(indices[output]) for reading in readings):
            if len(last) == out:
                yield Stack(torch.cat(padded), biases, {"o": last.T, "o bias": bias_of(output, out, indices)})


def head_shapes(rows: int, joined: int, heads: int) -> Iterator[tuple[int, dict[str, int]]]:
    """The KV head counts, each with the widths of q, k and v, that use up `rows` and join to `joined`."""
    value_width = joined // heads
    for kv_heads in (count for count in range(heads, 0, -1) if heads % count == 0):
        width, left = divmod(rows - kv_heads * value_width, heads + kv_heads)
        if width > 0 and not left and (width == value_width or kv_heads == heads):
            yield kv_heads, {"q": heads * width, "k": kv_heads * width, "v": kv_heads * value_width}


def arrangements(sizes: Mapping[str, int], kv_heads: int) -> Iterator[dict[str, Tensor]]:
    """The rows of q, k and v in any order: in blocks, head by head, or channel by channel."""
    rows = torch.arange(sum(sizes.values()))
    for groups, apart, order in product(
        dict.fromkeys((1, kv_heads, sizes["k"])), (0, 1), permutations("qkv")
    ):
        if any(size % groups for size in sizes.values()) or (apart and groups == 1):
            continue
        start = sizes[order[0]] * apart  # the first may be a block of its own
        parts = (
            rows[start:]
            .view(groups, -1)
            .split_with_sizes([sizes[role] // groups for role in order[apart:]], 1)
        )
        yield {order[0]: rows[:start]} | {r: p.flatten() for r, p in zip(order[apart:], parts, strict=True)}


def owner(place: Tensor, indices: Mapping[str, Tensor]) -> tuple[str, int]:
    """The parameter in which a place starts, and how many elements in."""
    first = int(place.flatten()[0])
    return next((n, first - int(i.min())) for n, i in indices.items() if i.min() <= first <= i.max())
