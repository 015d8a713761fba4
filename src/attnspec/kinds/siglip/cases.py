"""The recipe for a call of the loss, and the values that each of its fields may take."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES

SIZES = (1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 65, 128, 130, 257, 512, 513, 1024, 1025)
WIDTHS = (1, 2, 3, 8, 16, 64, 129)
SHARED_SHAPES = [
    ("float32", 8, 16),
    ("float32", 1, 3),
    ("bfloat16", 17, 16),
    ("float16", 65, 129),
    ("float32", 1025, 8),
]
SCALARS = ("temperature", "bias")


@dataclass(frozen=True)
class Batch:
    """The arguments of one call as the subject gets them, so `temperature` is t or log t by convention."""

    x: Tensor
    y: Tensor
    temperature: Tensor
    bias: Tensor

    def but(self, **changes: Tensor) -> Self:
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class SiglipCase(Case):
    kind: ClassVar[str] = "siglip"
    ladders: ClassVar[Axes] = {"n": SIZES, "width": WIDTHS}
    value_fields: ClassVar = ("rows", "lengths", "t", "bias", "upstream")

    n: int = 1
    width: int = 2
    rows: str = "integers"  # a recipe in `directions`
    lengths: str = "drawn"  # a recipe in `stretched`
    t: float = 1.0
    bias: float = 0.0
    float32_scalars: bool = False  # beside half-precision rows, as in mixed-precision training
    grad: str = ""  # "towers", "temperature", "bias" or "all"
    upstream: float = 1.0
    chunk: int | None = None  # for a subject with a chunk option; None leaves its own
    normalise: bool | None = None  # for a subject with such a switch; None leaves its own
    trains: bool = False  # from the scalars that the subject came with

    @property
    def scalar_dtype(self) -> torch.dtype:
        dtype = self.torch_dtype
        return torch.promote_types(dtype, torch.float32) if self.float32_scalars else dtype

    def features(self) -> Features:
        table = [
            (self.scalar_dtype != self.torch_dtype, "float32_scalars", "float32_scalars"),
            (self.lengths == "stretched", "normalises", "lengths"),
            (self.chunk, "chunk_size", "chunk"),
            (self.chunk and self.n % self.chunk, "uneven_chunks", "chunk"),
            (self.normalise is not None, "normalise_switch", "normalise"),
            (self.trains, "own_scalars", "trains"),
            (self.grad, "backward", "grad"),
            *((self.grad == name, f"{name}_backward", "grad") for name in SCALARS),
        ]
        return super().features() | {feature: (name,) for present, feature, name in table if present}

    def work(self) -> int:
        return self.n * (self.n + self.width)

    def shared_shapes(self) -> list[dict[str, Any]]:
        return [{"dtype": dtype, "n": n, "width": width} for dtype, n, width in SHARED_SHAPES]

    def towers(self) -> tuple[Tensor, Tensor]:
        """The rows of x and of y, in float64."""
        x, y = self.directions()
        return self.stretched(x, "x"), self.stretched(y, "y")

    def directions(self) -> tuple[Tensor, Tensor]:
        n, generator = self.n, self.generator("rows")
        x, y = torch.randn(2, n, self.width, generator=generator, dtype=torch.float64)
        axes = torch.eye(self.width, dtype=torch.float64)[torch.arange(n) % self.width]
        return {
            "integers": (x.sign() * x.abs().ceil(), y.sign() * y.abs().ceil()),  # never a zero row
            "axes": (axes, axes),
            "normal": (x, y),
            "matched": (x, x + y / 4),
            "opposite": (x, -x),
            "duplicates": (x[torch.arange(n) // 2], y[torch.arange(n) // 2]),
            "same_sign": (x.abs(), y.abs()),
        }[self.rows]

    def stretched(self, rows: Tensor, tower: str) -> Tensor:
        """Give each row a length between 1e-3 and 1e3, or 0.1 and 10 where float16 must hold its square."""
        lengths = rows.square().sum(-1, keepdim=True).sqrt()
        decades = 1 if self.dtype == "float16" else 3
        mixed = 2 * torch.rand(len(rows), 1, generator=self.generator(tower), dtype=torch.float64) - 1
        if self.lengths == "drawn":
            return rows * (lengths.clamp(min=10.0**-decades) / lengths)
        power = {"unit": 0.0, "short": -1.0, "long": 1.0, "stretched": mixed}[self.lengths]
        return rows / lengths * torch.pow(10.0, decades * torch.as_tensor(power, dtype=torch.float64))


DEFAULTS: dict[str, Any] = {
    "dtype": list(DTYPES),
    "n": [1, 2, 3, 8, 17, 65, 130, 257],
    "width": [2, 1, 3, 16, 129],
    "rows": ["integers", "axes", "normal", "matched", "opposite", "duplicates", "same_sign"],
    "lengths": ["drawn", "unit", "stretched", "short", "long"],
    "t": [1.0, 3.0, 10.0, 0.25, 117.0, 2000.0],
    "bias": [0.0, -1.0, 2.5, -10.0, -200.0],
    "float32_scalars": [False, True],
}


def siglip_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `SiglipCase` or of `Space`."""
    return space(SiglipCase, DEFAULTS, **choices)
