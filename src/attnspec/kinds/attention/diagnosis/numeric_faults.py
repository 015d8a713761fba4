"""Named faults of precision and range, each with the constants that people choose for it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from attnspec.diagnose.roundings import ROUNDINGS
from attnspec.kinds.attention.diagnosis.faults import Slip, scores, unmasked
from attnspec.kinds.attention.diagnosis.option_faults import changed, mixed
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.oracle import Forward

Rounding = Callable[[Tensor], Tensor]
NO_MAXIMUM = "No maximum is subtracted, so extreme scores overflow or underflow."
TILES = (16, 32, 64, 128)


def rounding_faults(name: str, rounded: Rounding) -> Iterator[Slip]:
    def operands(*which: str) -> Callable[[Inputs], dict[str, Tensor]]:
        return lambda inputs: {one: rounded(getattr(inputs, one)) for one in which}

    yield Slip(name, f"The values pass through {name}.", operands("v"))
    yield Slip(name, f"The queries and keys pass through {name}.", operands("q", "k"))
    yield Slip(name, f"The queries, keys and values pass through {name}.", operands("q", "k", "v"))
    yield changed("bias", f"The bias passes through {name}.", lambda bias, _: rounded(bias))
    yield Slip(name, f"The scores pass through {name}.", result=lambda f: mixed(f, rounded(unmasked(f))))
    yield Slip(name, f"The weights pass through {name}.", result=lambda f: rounded(f.weights) @ f.v)
    yield Slip(name, f"The output passes through {name}.", result=lambda f: rounded(f.output))


def shifted_by(f: Forward, top: Tensor) -> Tensor:
    """The output if `top` is subtracted before the exponential, in the range that a kernel has."""
    terms = (scores(f) - top).to(torch.promote_types(f.inputs.q.dtype, torch.float32)).exp().double()
    return terms / terms.sum(-1, keepdim=True).clamp(min=math.ulp(0)) @ f.v


def online(f: Forward, tile: int, *, output_decays: bool) -> Tensor:
    """An online softmax that rescales only one of its two running sums."""
    tops = torch.stack([part.amax(-1) for part in torch.split(scores(f), tile, -1)], -1).cummax(-1).values
    top_so_far = tops.maximum(f.sink).repeat_interleave(tile, -1)[..., : f.v.shape[2]]  # a sink comes first
    stale, right = (scores(f) - top_so_far).exp().nan_to_num(), f.shifted.exp()
    if output_decays:
        return right @ f.v / (stale.sum(-1, keepdim=True) + f.sink.isfinite()).clamp(min=1)
    return stale @ f.v / f.total


def family(
    words: str, constants: tuple[float, ...], result: Callable[[Forward, float], Tensor]
) -> list[Slip]:
    def member(constant: float) -> Slip:
        return Slip(words, words.format(constant), result=lambda f: result(f, constant))

    return [member(constant) for constant in constants]


NUMERIC_FAULTS = (
    *(fault for name, rounded in ROUNDINGS.items() for fault in rounding_faults(name, rounded)),
    *family(
        "{:g} is added to the softmax's denominator.",
        (1, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12),
        lambda f, epsilon: f.output * f.total / (f.total + epsilon),
    ),
    *family(
        "The scores are clamped to ±{:g}.",
        (10, 20, 30, 50, 60, 80, 100, 1e4),
        lambda f, most: mixed(f, unmasked(f).clamp(-most, most)),
    ),
    *family(
        "The exponent is clamped at -{:g}, so even a hidden key keeps some weight.",
        (10, 20, 30, 50),
        lambda f, most: f.shifted.clamp(min=-most).softmax(-1) @ f.v,
    ),
    *family(
        "Weights below {:g} are skipped.",
        (1e-2, 1e-3, 1e-4, 1e-5, 1e-6),
        lambda f, least: (f.weights * (f.weights >= least)) @ f.v,
    ),
    # Where such a key wins, many constants give the same output, so the words name none.
    *family(
        "Hidden scores are set to a finite number, not to -inf.",
        (1e2, 1e3, 1e4, 5e4, 65504, 1e5, 1e6, 1e9),
        lambda f, fill: unmasked(f).masked_fill(f.hidden, -fill).softmax(-1) @ f.v,
    ),
    *family(
        "Hidden scores are lowered by a finite amount, not set to -inf.",
        (30, 1e2, 1e3, 1e4, 1e5, 1e6, 1e9),
        lambda f, fill: (unmasked(f) - fill * f.hidden).softmax(-1) @ f.v,
    ),
    *family(
        "The running output is not rescaled when the maximum grows.",
        TILES,
        lambda f, tile: online(f, int(tile), output_decays=False),
    ),
    *family(
        "The running sum is not rescaled when the maximum grows.",
        TILES,
        lambda f, tile: online(f, int(tile), output_decays=True),
    ),
    Slip(
        "maximum_from_zero",
        "The row maximum starts at zero, so a row of very low scores underflows.",
        result=lambda f: shifted_by(f, f.peak.clamp(min=0)),
    ),
    Slip(
        "no_maximum",
        NO_MAXIMUM,
        result=lambda f: shifted_by(f, torch.zeros_like(f.peak)),
    ),
    Slip(
        "maximum_of_head",
        "One maximum serves all rows, so a row far below it underflows.",
        result=lambda f: shifted_by(f, f.peak.amax(-2, keepdim=True)),
    ),
    Slip(
        "maximum_of_hidden",
        "The row maximum includes hidden keys, so a large one underflows the rest.",
        result=lambda f: shifted_by(f, unmasked(f).amax(-1, keepdim=True)),
    ),
)
