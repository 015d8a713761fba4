"""The report for a terminal. Text from the subject is only ever `Text`, never markup."""

import io
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from attnspec.core.clauses import clause
from attnspec.report.model import STATUSES, Check, Report, size_of

COLOURS = {"conforms": "green", "violates": "red", "fail": "red", "hazard": "yellow"}
SHOWN_IN_FULL = 2


def render(report: Report) -> RenderableType:
    counts = ", ".join(f"{report.counts[status]} {status}" for status in STATUSES if report.counts[status])
    cases = sum(check.cases for check in report.checks)
    parts: list[RenderableType] = [
        Text.assemble(
            (report.verdict.upper(), f"bold {COLOURS.get(report.verdict, 'yellow')}"),
            plain(f"  {report.target}  as {report.kind}"),
        ),
        Text(f"Clauses: {counts}. {cases:,} cases, seed {report.seed}, effort {report.effort}."),
    ]
    for status in ("fail", "hazard"):
        found = sorted((check for check in report.checks if check.status == status), key=size_of)
        parts += [Padding(finding(check), (1, 0, 0, 0), expand=False) for check in found[:SHOWN_IN_FULL]]
        parts += section(f"More with status {status}", {c.clause: c.detail for c in found[SHOWN_IN_FULL:]})
    sources = {name: f"  ({source})" for name, source in report.pinned_by.items()}
    parts += section("Conventions", {k: v + sources.get(k, "") for k, v in report.conventions.items()})
    parts += section("Limits", grouped(report.limits))
    parts += section("Inconclusive", details(report, "inconclusive"))
    parts += section("Not checked", grouped(details(report, "unsupported")))
    parts += [Padding(plain(note), (1, 0, 0, 0), expand=False) for note in report.notes]
    return Group(*parts)


def details(report: Report, status: str) -> dict[str, str]:
    return {check.clause: check.detail for check in report.checks if check.status == status}


def grouped(rows: dict[str, str]) -> dict[str, str]:
    """One row for all the names that share a reason."""
    names: dict[str, list[str]] = {}
    for name, reason in rows.items():
        names.setdefault(reason, []).append(name)
    return {", ".join(sharing): reason for reason, sharing in names.items()}


def section(title: str, rows: dict[str, str]) -> list[RenderableType]:
    return [Text(f"\n{title}", "bold"), table(rows)] if rows else []


def table(rows: dict[str, str]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(max_width=44, overflow="fold")
    grid.add_column(overflow="fold")
    for name, value in rows.items():
        grid.add_row(plain(name), plain(value))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def finding(check: Check) -> RenderableType:
    heading = Text.assemble(
        (check.status.upper(), f"bold {COLOURS[check.status]}"),
        (f"  {check.clause}", "bold"),
        f"  {clause(check.clause).title}",
    )
    example = check.counterexample or {}
    rows = {"found": check.detail}
    if check.diagnosis:
        rows["cause"] = check.diagnosis
    if "case" in example:
        rows["case"] = ", ".join(f"{name}={value!r}" for name, value in example["case"].items())
    calls = example.get("calls", [])
    for number, call in enumerate(calls, start=1):
        prefix = f"call {number}: " if len(calls) > 1 else ""
        rows |= {prefix + name: value_text(value) for name, value in call.items()}
    rows |= {name: value_text(example[name]) for name in ("expected", "actual") if name in example}
    return Group(heading, table(rows))


def value_text(value: Any) -> str:
    if not isinstance(value, dict):
        return repr(value)
    layout = f", strides {value['strides']}, offset {value['offset']}" if "strides" in value else ""
    if "values" not in value:
        return f"{value['dtype']} {value['shape']}{layout}"
    return numbers(value["values"]) + layout


def numbers(values: Any) -> str:
    if isinstance(values, list):
        return f"[{', '.join(map(numbers, values))}]"
    return f"{values:.6g}" if isinstance(values, float) else str(values)


def plain(text: str) -> Text:
    """Control characters could redraw the terminal, so they are shown escaped."""
    return Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text))


def as_string(renderable: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=110, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
