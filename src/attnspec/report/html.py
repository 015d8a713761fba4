"""The report as one web page that needs no network and no script."""

import math
from dataclasses import dataclass
from typing import Any

from attnspec.core.clauses import clause
from attnspec.report.model import Report
from attnspec.report.text import LARGEST_MATRIX, coverage, facts, lines, obstacles, plain, scope, summary

Matrix = list[list[float]]


@dataclass(frozen=True)
class HeatMap:
    title: str
    rows: Matrix
    darkest: float  # the magnitude that gets the full colour

    @property
    def numbered(self) -> bool:
        return max(len(self.rows), len(self.rows[0])) <= LARGEST_MATRIX

    def shade(self, value: float) -> float:
        return min(abs(value) / self.darkest, 1.0) if self.darkest else 0.0

    def tone(self, value: float) -> str:
        return "broken" if not math.isfinite(value) else "below" if value < 0 else "above"


def largest(*matrices: Matrix) -> float:
    return max((abs(x) for rows in matrices for row in rows for x in row if math.isfinite(x)), default=0.0)


def heat_maps(attention: dict[str, Any]) -> list[HeatMap]:
    """The two sets of weights share a scale. Their difference has its own, so that a small one shows."""
    expected, recovered = ([list(map(float, row)) for row in attention[k]] for k in ("expected", "recovered"))
    errors = [[y - x for x, y in zip(*rows, strict=True)] for rows in zip(expected, recovered, strict=True)]
    return [
        HeatMap("Expected weights", expected, largest(expected, recovered)),
        HeatMap("Recovered from its outputs", recovered, largest(expected, recovered)),
        HeatMap("Recovered − expected", errors, largest(errors)),
    ]


def to_html(report: Report) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # most runs write no page

    environment = Environment(
        loader=PackageLoader("attnspec.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["plain"] = lambda text: plain(str(text)).plain
    return environment.get_template("page.html").render(
        report=report,
        summary=summary(report),
        scope=scope(report),
        coverage={"To reach a verdict": obstacles(report), **coverage(report)},
        clause=clause,
        facts=facts,
        lines=lines,
        heat_maps=heat_maps,
    )
