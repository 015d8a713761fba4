"""Statistical tests of an output, row by row and pooled over rows; see `spec/accuracy.md`."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from attnspec.core.compare import as_float64
from attnspec.core.errors import Violation
from attnspec.kinds.attention.bounds import Expected
from attnspec.kinds.attention.noise import Allowance, Noise, deviation_of, dot

FALSE_ALARMS = 1e-9  # for one call, under the model
TESTS_FOR_A_ROW = 7  # three of its own, and at most two for its head and two for the call
PROBES = 4  # mixtures of keys, enough that unrelated rows seldom look alike
RESOLVED = 8  # an effect of a few roundings may be rounded away in every row alike


class Pool:
    """The errors of many rows along the direction of one slip, each in units of the row's own rounding."""

    def __init__(self, z: float) -> None:
        self.z = z
        self.error = self.effect = self.shared = 0.0
        self.key_reach = torch.zeros(1, dtype=torch.float64)
        self.likenesses: list[Tensor] = []

    def add(self, error: Tensor, effect: Tensor, allowance: Allowance, likeness: Tensor) -> None:
        own = allowance.own_limit + allowance.own_deviation
        rows = (effect > RESOLVED * own) & (own > 0)
        shares = 1 / own[rows]
        self.error += float(shares @ error[rows])
        self.effect += float(shares @ effect[rows])
        self.shared += float(shares @ (allowance.shared_limit + self.z * allowance.shared_deviation)[rows])
        self.key_reach = self.key_reach + shares @ allowance.key_reach[rows]
        self.likenesses.append(likeness[rows])

    def allowed(self) -> float:
        """Rows that are alike add up, and the groups add in quadrature."""
        _, counts = torch.unique(torch.cat(self.likenesses), dim=0, return_counts=True)
        return self.shared + self.z * (float(deviation_of(self.key_reach)) + math.sqrt(counts.square().sum()))


class Tests:
    """All the tests of one call, on `rows` rows in all. They share its rate of false alarms."""

    def __init__(self, rows: int, channels: int) -> None:
        surprise = math.log(2 * TESTS_FOR_A_ROW * rows / FALSE_ALARMS)
        self.z = math.sqrt(2 * surprise)
        self.z_of_any_direction = math.sqrt(channels + 2 * math.sqrt(channels * surprise) + 2 * surprise)
        self.head: dict[str, Pool] = defaultdict(lambda: Pool(self.z))
        self.call: dict[str, Pool] = defaultdict(lambda: Pool(self.z))
        self.worst, self.sharp = 0.0, False

    def assert_rows(self, output: Tensor, expected: Expected, probes: Tensor) -> None:
        """`output` is some rows of one head, already found within the worst case."""
        __tracebackhide__ = True
        noise, bound = Noise(expected), expected.output.bound[0, 0]
        judged = bound.isfinite().all(-1)
        error = (as_float64(output) - noise.output).where(judged[:, None], 0.0)

        def assert_along(direction: Tensor, allowed: Tensor) -> None:
            __tracebackhide__ = True
            ratios = (dot(direction, error).abs() / allowed).nan_to_num(nan=0.0)
            row = int(ratios.argmax())
            self.worst = max(self.worst, float(ratios[row]))
            if ratios[row] > 1:
                channel = int((direction[row] * error[row]).abs().argmax())
                raise Violation(
                    f"output{[0, 0, row, channel]} is {float(output[row, channel]):.9g}; expected "
                    f"{float(noise.output[row, channel]):.9g}. Its row is off by "
                    f"{float(ratios[row]):.3g} times what rounding explains",
                    tensor="output",
                    index=(0, 0, row, channel),
                )

        # A wrong scale also changes a row's size, which has its own wide allowance: leave that part out.
        size, response = unit(noise.output), noise.scale_response
        slips = {
            "the size of the output": (size, noise.output),
            "the scale of the scores": (unit(response - dot(response, size)[:, None] * size), response),
        }
        likeness = noise.likeness(probes)
        for slip, (direction, change) in slips.items():
            allowance, effect = noise.along(direction), dot(direction, change).where(judged, 0.0)
            allowed = allowance.at(self.z)
            assert_along(direction, allowed)
            self.sharp |= bool((2 * allowed < effect).any())
            for pools in (self.head, self.call):
                pools[slip].add(dot(direction, error), effect, allowance, likeness)
        # Each channel counts by its own bound, so that a large one does not hide the others.
        direction = unit(error / bound * (bound.amin(-1, keepdim=True) / bound))
        assert_along(direction, noise.along(direction).at(self.z_of_any_direction))

    def assert_pooled(self, pools: dict[str, Pool], where: str) -> None:
        """Judge the pools, and empty them."""
        __tracebackhide__ = True
        while pools:
            slip, pool = pools.popitem()
            if not pool.effect:
                continue
            allowed = pool.allowed()
            self.worst = max(self.worst, abs(pool.error) / allowed)
            if abs(pool.error) > allowed:
                raise Violation(
                    f"{where} errs as if {slip} were off by {100 * pool.error / pool.effect:+.3g}%; "
                    f"expected at most ±{100 * allowed / pool.effect:.2g}% from rounding",
                    tensor="output",
                )


def probes_of(k: Tensor) -> Tensor:
    """Random mixtures of one head's keys, as far from their mean as a key is."""
    mixing = torch.randn(PROBES, len(k), dtype=k.dtype, generator=torch.Generator().manual_seed(0))
    return (mixing - mixing.mean(-1, keepdim=True)) @ k / math.sqrt(len(k))


def unit(rows: Tensor) -> Tensor:
    return (rows / dot(rows, rows).sqrt()[:, None]).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
