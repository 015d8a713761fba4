"""The frequencies and gains of `spec/rotary.md`, in float64. `width` counts the turned channels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def plain(base: float, width: int) -> Tensor:
    """Su et al., RoFormer, arXiv:2104.09864."""
    return float(base) ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)


def linear(base: float, width: int, factor: float) -> Tensor:
    """Chen et al., position interpolation, arXiv:2306.15595."""
    return plain(base, width) / factor


def ntk(base: float, width: int, factor: float) -> Tensor:
    """The base that slows the last pair by `factor` and leaves the first. arXiv:2309.00071, "NTK-aware"."""
    return plain(base, width) / factor ** torch.linspace(0, 1, width // 2, dtype=torch.float64)


def dynamic(base: float, width: int, factor: float, context: int, positions: int) -> Tensor:
    """NTK scaling that starts at the end of the context, as transformers' rope type "dynamic" has it."""
    return ntk(base, width, 1 + factor * max(positions / context - 1, 0))


def slowed(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """From each frequency as it is, at a share of 0, to that over `factor`, at 1."""
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def yarn(
    base: float, width: int, factor: float, context: int, fast: float, slow: float, *, truncate: bool
) -> Tensor:
    """Peng et al., YaRN, arXiv:2309.00071, with the authors' coded ramp, straight in the pair's index."""

    def pair_that_makes(turns: float) -> float:
        return width / 2 * math.log(context / (math.tau * turns), base)

    first, last = pair_that_makes(fast), pair_that_makes(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    pairs = torch.arange(width // 2, dtype=torch.float64)
    share = (pairs - first) / (last - first) if last != first else (pairs > first).double()
    return slowed(plain(base, width), factor, share)


def llama3(base: float, width: int, factor: float, context: int, fast: float, slow: float) -> Tensor:
    """A ramp that is straight in the turns made over the context: Meta's Llama 3.1, and YaRN as printed."""
    turns = plain(base, width) * context / math.tau
    share = (fast - turns) / (fast - slow) if fast != slow else (turns < slow).double()
    return slowed(plain(base, width), factor, share)


def longrope(base: float, width: int, factors: Sequence[float]) -> Tensor:
    """Ding et al., LongRoPE, arXiv:2402.13753: each pair has a factor of its own."""
    return plain(base, width) / torch.tensor(factors, dtype=torch.float64)


def proportional(base: float, width: int, head_width: int, factor: float) -> Tensor:
    """Barbero et al., p-RoPE, arXiv:2410.06205: the fastest pairs of a whole head."""
    return linear(base, head_width, factor)[: width // 2]


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """YaRN's root of 1/t. The weight `mscale` is from DeepSeek-V2's code."""
    return 1 + mscale * math.log(max(factor, 1)) / 10


def longrope_gain(factor: float, context: int) -> float:
    """As Phi-3's code has it."""
    return math.sqrt(1 + math.log(max(factor, 1), context))
