"""Runs a stretch of a tape again on other values, to see what depends on what."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Flag, auto

import torch
from torch import Tensor

from attnspec.inside.tape import Step, Value, downstream, upstream

SOFTMAXES = {"softmax", "safe_softmax", "masked_softmax"}
NORMS = {"native_layer_norm", "fused_rms_norm", "native_group_norm"}
# Outside training these only give each channel a gain and an offset.
BATCH_NORMS = {"native_batch_norm", "native_batch_norm_legit_no_training", "native_batch_norm_legit"}
BATCH_NORMS |= {"batch_norm_no_update", "cudnn_batch_norm"}
MIXERS = {"convolution", "avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"}
MIXERS |= {"adaptive_avg_pool2d", "adaptive_max_pool2d", "upsample_bilinear2d"}
ACTIVATIONS = {"relu", "gelu", "silu", "elu", "mish", "softplus", "hardswish", "leaky_relu", "hardtanh"}
ACTIVATIONS |= {"tanh", "sigmoid", "clamp", "clamp_min", "clamp_max"}
NEUTRAL = {"mul": 1, "div": 1, "add": 0, "sub": 0}
NOWHERE = -1


class Mode(Flag):
    AS_IS = 0
    APART = auto()  # norms, softmaxes and other sums no longer spread one element over its neighbours
    PLAIN = auto()  # learnt gains are 1, learnt offsets 0, and convolutions and pools pass their input on
    LINEAR = auto()  # activations pass their input on
    BARE = APART | PLAIN | LINEAR


@dataclass(frozen=True)
class Origins:
    """For each element of a tensor, the label of the elements that it comes from."""

    label: Tensor  # the one that moves it most, or NOWHERE
    several: Tensor  # whether others move it too

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Origins":
        return Origins(rearrange(self.label), rearrange(self.several))


class Stretch:
    """The steps between some values and others. All that they read besides stays as it was recorded."""

    def __init__(
        self,
        sources: Collection[Value],
        targets: Collection[Value],
        enter: Callable[[Step], bool] = lambda _: True,
    ) -> None:
        made = {source.step for source in sources}
        first = min((step.number if step else -1 for step in made), default=-1)
        before = upstream(targets, lambda step: step.number > first and step not in made and enter(step))
        self.sources, self.targets = list(sources), list(dict.fromkeys(targets))
        self.steps = downstream(sources, set(before).__contains__)
        self.skipped: set[Step] = set()  # in the plain mode, these pass their first input on
        self.values = {*sources, *(value for step in self.steps for value in step.results)}

    def having(self, names: Collection[str]) -> list[Step]:
        return [step for step in self.steps if step.name in names]

    def constants(self, step: Step) -> list[Value]:
        return [value for value in step.inputs if value not in self.values]

    @property
    def is_routed(self) -> bool:
        """Whether the tokens themselves choose where they go, as to experts."""
        indexing = self.having({"index", "index_put", "index_add", "gather", "scatter", "index_select"})
        return any(v.live and not v.tensor.is_floating_point() for step in indexing for v in step.inputs)

    @property
    def roundoff(self) -> float:
        """Of the coarsest format on the way. Modules keep tables in float32, whatever they are cast to."""
        tensors = [value.tensor for step in self.steps for value in (*step.inputs, *step.results)]
        formats = {t.dtype for t in tensors if t.is_floating_point() and t.ndim} | {torch.float32}
        return max(float(torch.finfo(dtype).eps) for dtype in formats) / 2

    def run(self, given: Mapping[Value, Tensor], mode: Mode = Mode.AS_IS) -> dict[Value, Tensor]:
        known = {value: tensor.to(value.tensor) for value, tensor in given.items()}
        for step in self.steps:
            if not any(value in known for value in step.inputs):
                continue
            results = stand_in(step, known, mode) if mode else None
            if Mode.PLAIN in mode and step in self.skipped:
                results = [
                    next(known[one] for one in step.inputs if one in known).expand_as(step.results[0].tensor)
                ]
            if results is None:
                args, kwargs = step.arguments(plain_operands(step, known) if Mode.PLAIN in mode else known)
                results = step.function(*args, **kwargs)
            known.update(zip(step.results, results, strict=False))
        return {value: value.tensor for value in self.targets} | known

    def trace(self, labels: Mapping[Value, Tensor], mode: Mode = Mode.BARE) -> dict[Value, Origins]:
        """Follow the labels of the sources' elements to the targets.

        Each bit of a label takes two runs: one moves the elements that have it, and one the rest.
        """
        # A norm that spreads is at its steepest at zero, so it starts from what was recorded.
        start = {one: torch.zeros_like(one.tensor) if Mode.APART in mode else one.tensor for one in labels}
        rest = self.run(start, mode)
        generator = torch.Generator().manual_seed(0)
        # Unequal moves never tie, and nearly equal ones leave the larger coefficient ahead.
        moves = {
            source: 1 + torch.rand(one.shape, generator=generator) / 1024 for source, one in labels.items()
        }

        def responses(bit: int, side: int) -> list[Tensor]:
            chosen = {s: start[s].cpu() + moves[s] * (one >> bit & 1 == side) for s, one in labels.items()}
            found = self.run(chosen, mode)
            return [distance(found[value], rest[value]) for value in self.targets]

        origins = {}
        for value in self.targets:
            origins[value] = Origins(
                torch.full(value.tensor.shape, NOWHERE), torch.zeros(value.tensor.shape).bool()
            )
        for bit in range(max(1, max(int(one.max()) for one in labels.values()).bit_length())):
            for value, off, on in zip(self.targets, responses(bit, 0), responses(bit, 1), strict=True):
                label, several = origins[value].label, origins[value].several
                if bit == 0:
                    label += (on + off) > 0
                label += ((on > off) & (label >= 0)) * 2**bit
                several |= torch.minimum(on, off) > 0
        return origins


def distance(one: Tensor, other: Tensor) -> Tensor:
    difference = one - other if one.is_floating_point() or one.is_complex() else (one != other).float()
    return difference.abs().nan_to_num_(0, 0, 0).cpu()


def is_a_turn(step: Step) -> bool:
    """A sum over a product with a table, which is how some write a rotation as a 2 by 2 matrix."""
    product = step.inputs[0].step
    return step.name == "sum" and bool(
        product and product.name == "mul" and not all(v.live for v in product.inputs)
    )


def stand_in(step: Step, known: Mapping[Value, Tensor], mode: Mode) -> list[Tensor] | None:
    """The results of a step that this mode replaces."""
    name, shape = step.name, step.results[0].tensor.shape if step.results else None
    moving = next((known[value] for value in step.inputs if value in known), None)
    if moving is None or shape is None:
        return None
    if Mode.APART in mode and step.reduces and not is_a_turn(step):
        return [torch.ones_like(v.tensor) if v.tensor.is_floating_point() else v.tensor for v in step.results]
    if (Mode.APART in mode and (name in NORMS or name in SOFTMAXES)) or (
        Mode.LINEAR in mode and name in ACTIVATIONS
    ):
        return [moving.to(step.results[0].tensor.dtype)]
    if name in BATCH_NORMS:
        return [moving]
    mixes = name in MIXERS or (name in ("mm", "bmm", "addmm") and any(value.learnt for value in step.inputs))
    if Mode.PLAIN in mode and mixes:
        if moving.shape == shape:
            return [moving]
        alike = moving.flatten()[torch.arange(shape.numel()) % moving.numel()].view(shape)
        return [torch.ones_like(alike) if Mode.APART in mode else alike]
    return None


def plain_operands(step: Step, known: dict[Value, Tensor]) -> dict[Value, Tensor]:
    learnt = [value for value in step.inputs if value.learnt and value not in known]
    if learnt and step.name in NEUTRAL:
        return known | {value: torch.full_like(value.tensor, NEUTRAL[step.name]) for value in learnt}
    if learnt and step.name in NORMS:  # its gain comes before its offset
        return known | {v: torch.full_like(v.tensor, v is learnt[0]) for v in learnt}
    return known
