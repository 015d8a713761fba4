"""The report for a terminal. Text from the subject is only ever `Text`, never markup."""

import io
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from attnspec.core.clauses import clause
from attnspec.report.model import STATUSES, Check, Finding, Report, refused_share

COLOURS = {"conforms": "green", "violates": "red", "fail": "red", "hazard": "yellow"}
LARGEST_MATRIX = 8  # keys or queries
MOST_LINES = 3  # of source, for one finding


def render(report: Report) -> RenderableType:
    verdict = (report.verdict.upper(), f"bold {COLOURS.get(report.verdict, 'yellow')}")
    parts: list[RenderableType] = [
        Text.assemble(verdict, plain(f"  {report.target}  as {scope(report)}")),
        Text(summary(report)),
        *section("To reach a verdict", obstacles(report)),
    ]
    parts += [Padding(finding(found), (1, 0, 0, 0), expand=False) for found in report.findings]
    for title, rows in coverage(report).items():
        parts += section(title, rows)
    parts += [Padding(plain(note), (1, 0, 0, 0), expand=False) for note in report.notes]
    return Group(*parts)


def scope(report: Report) -> str:
    """The kind, and what the verdict does not cover."""
    idle = report.unexercised["parameters"]
    defaults = f"{len(idle)} parameter{'s' * (len(idle) > 1)} not exercised ({', '.join(idle)})"
    return "; ".join([report.kind, *report.caveats, *([defaults] if idle else [])])


def obstacles(report: Report) -> dict[str, str]:
    undecided = report.undecided if report.verdict == "inconclusive" else []
    return grouped({check.clause: check.detail for check in undecided})


def summary(report: Report) -> str:
    counts = ", ".join(f"{report.counts[status]} {status}" for status in STATUSES if report.counts[status])
    cases, found = sum(check.cases for check in report.checks), len(report.findings)
    excused = sum(bool(c.expected_failure) for c in report.checks if c.status in ("fail", "hazard"))
    counts += f"; {excused} failed as expected" if excused else ""
    rejected = sum(check.rejected for check in report.checks)
    return (
        f"{'PARTIAL: the audit was interrupted. ' if report.partial else ''}"
        f"{found} finding{'' if found == 1 else 's'}. Clauses: {counts or 'none'}. "
        f"{cases:,} cases{f' and {rejected:,} refused' if rejected else ''}, "
        f"seed {report.seed}, effort {report.effort}."
    )


def coverage(report: Report) -> dict[str, dict[str, str]]:
    """What the subject was held to, and what was left out, as titled tables."""
    sources = {name: f"  ({source})" for name, source in report.pinned_by.items()}
    remarks = {clause_id: detail for clause_id, detail in details(report, "pass").items() if detail}
    return {
        **expectations(report),
        **{f"Attention in {name}": facts for name, facts in report.layers.items()},
        "Conventions": {name: value + sources.get(name, "") for name, value in report.conventions.items()},
        "Limits": grouped(report.limits | remarks),
        "Refused": {c.clause: refused_share(c) for c in report.checks if c.status == "pass" and c.rejected},
        "Inconclusive": grouped(details(report, "inconclusive")),
        "Not checked": grouped(details(report, "unsupported")),
    }


def expectations(report: Report) -> dict[str, dict[str, str]]:
    if not (expected := [check for check in report.checks if check.expected_failure]):
        return {}
    met = [check for check in expected if check.status in ("fail", "hazard")]
    return {
        "Failed, and not expected to": grouped({c.clause: c.status for c in report.failures}),
        "Failed as expected": grouped({c.clause: str(c.expected_failure) for c in met}),
        "Expected to fail, but did not": grouped(
            {c.clause: f"now {c.status} (was: {c.expected_failure})" for c in expected if c not in met}
        ),
    }


def details(report: Report, status: str) -> dict[str, str]:
    told = report.undecided if report.verdict == "inconclusive" else []
    return {c.clause: c.detail for c in report.checks if c.status == status and c not in told}


def grouped(rows: dict[str, str]) -> dict[str, str]:
    """One row for all the names that share a reason."""
    names: dict[str, list[str]] = {}
    for name, reason in rows.items():
        names.setdefault(reason, []).append(name)
    return {", ".join(sharing): reason for reason, sharing in names.items()}


def section(title: str, rows: dict[str, str]) -> list[RenderableType]:
    return [Text.assemble("\n", plain(title), style="bold"), table(rows)] if rows else []


def table(rows: dict[str, str]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(max_width=44, overflow="fold")
    grid.add_column(overflow="fold")
    for name, value in rows.items():
        grid.add_row(plain(name), plain(value))
    return Padding(grid, (0, 0, 0, 2), expand=False)


def finding(found: Finding) -> RenderableType:
    check = found.check
    heading = Text.assemble(
        (check.status.upper(), f"bold {COLOURS[check.status]}"),
        (f"  {check.clause}", "bold"),
        f"  {clause(check.clause).title}",
    )
    parts: list[RenderableType] = [heading]
    for place, text in lines(check).items():
        # A path is never folded into a column, so that a terminal can make a link of it.
        row = Text("  ").join([Text.assemble(plain(place), style="bold"), plain(text)])
        parts.append(Padding(row, (0, 0, 0, 2), expand=False))
    parts.append(table(facts(found)))
    if matrices := (check.counterexample or {}).get("attention"):
        parts += side_by_side(matrices)
    return Group(*parts)


def lines(check: Check) -> dict[str, str]:
    """The places in the subject's source that a finding points at, each with its text."""
    quoted = {place_of(quote): quote["text"] for quote in check.source[:MOST_LINES]}
    return quoted or dict.fromkeys(check.location[:MOST_LINES], "")


def place_of(quote: dict[str, Any]) -> str:
    file = Path(quote["file"])
    if file.is_relative_to(Path.cwd()):
        file = file.relative_to(Path.cwd())
    if quote["cell"]:
        return f"{file}, cell {quote['cell']}, line {quote['line']}"
    return f"{file}:{quote['line']}" if quote["line"] else quote["file"]


def facts(found: Finding) -> dict[str, str]:
    check, example = found.check, found.check.counterexample or {}
    rows = {
        "cause": check.diagnosis or "",
        "found": check.detail,
        "also breaks": ", ".join(found.also_breaks),
    }
    rows["case"] = ", ".join(f"{name}={value!r}" for name, value in example.get("case", {}).items())
    calls = example.get("calls", [])
    for number, call in enumerate(calls, start=1):
        prefix = f"call {number}: " if len(calls) > 1 else ""
        tensors = {name: value for name, value in call.items() if isinstance(value, dict)}
        rows |= {prefix + name: value_text(value) for name, value in tensors.items()}
        rows[f"{prefix}options"] = ", ".join(f"{k}={v!r}" for k, v in call.items() if k not in tensors)
    shown = [name for name in ("expected", "actual", "allowed") if "values" in example.get(name, ())]
    rows |= {name: numbers(example[name]["values"], 2 if name == "allowed" else 6) for name in shown}
    return {name: text for name, text in rows.items() if text}


def side_by_side(matrices: dict[str, Any]) -> list[RenderableType]:
    expected, recovered = matrices["expected"], matrices["recovered"]
    if max(len(expected), len(expected[0])) > LARGEST_MATRIX:
        return []
    grid = Table.grid(padding=(0, 4))
    grid.add_row(
        "expected weights",
        f"recovered from its outputs (sample {matrices['sample']}, head {matrices['head']})",
    )
    for right, theirs in zip(expected, recovered, strict=True):
        cells = [
            (f"{float(x):5.3f} ", "" if f"{float(x):.3f}" == f"{y:.3f}" else "red")
            for x, y in zip(theirs, right, strict=True)
        ]
        grid.add_row(" ".join(f"{x:5.3f}" for x in right), Text.assemble(*cells))
    return [Padding(grid, (1, 0, 0, 2), expand=False)]


def value_text(value: dict[str, Any]) -> str:
    layout = f", strides {value['strides']}, offset {value['offset']}" if "strides" in value else ""
    if "values" not in value:
        return f"{value['dtype']} {value['shape']}{layout}"
    return numbers(value["values"]) + layout


def numbers(values: Any, digits: int = 6) -> str:
    if isinstance(values, list):
        return f"[{', '.join(numbers(value, digits) for value in values)}]"
    return f"{values:.{digits}g}" if isinstance(values, float) else str(values)


def plain(text: str) -> Text:
    """Control characters could redraw the terminal, so they are shown escaped."""
    return Text("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text))


def as_string(renderable: RenderableType) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=110, color_system=None).print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
