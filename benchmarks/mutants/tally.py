"""The results as tables, as a list of what was missed, and as lines of JSON."""

import json
from collections import defaultdict
from collections.abc import Callable

from rich.console import Console
from rich.table import Table

from benchmarks.mutants.auditing import Result

UNNOTICED = ("conforms", "inconclusive", "refused", "crashed", "timed out")


def as_json(result: Result) -> str:
    record = {name: value for name, value in vars(result).items() if name != "mutant"}
    if result.mutant:
        record |= {name: value for name, value in vars(result.mutant).items() if name != "swaps"}
        record |= {"shows_line": result.shows_line, "shows_statement": result.shows_statement}
    return json.dumps(record)


def share(part: int, whole: int) -> str:
    return f"{part} ({part / whole:.0%})" if whole else "0"


def figures(results: list[Result]) -> list[str]:
    noticed = [result for result in results if result.noticed]
    return [
        str(len(results)),
        share(len(noticed), len(results)),
        share(sum(result.shows_line for result in noticed), len(noticed)),
        share(sum(result.shows_statement for result in noticed), len(noticed)),
        *(str(sum(result.outcome == outcome for result in results)) for outcome in UNNOTICED),
    ]


def table_by(heading: str, key: Callable[[Result], str], results: list[Result]) -> Table:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    table = Table(heading, "mutants", "noticed", "line shown", "statement shown", *UNNOTICED)
    for name, group in groups.items():
        table.add_row(name, *figures(group))
    table.add_section()
    table.add_row("all", *figures(results))
    return table


def described(result: Result) -> str:
    mutant = result.mutant
    lines = [f"{result.subject}, {mutant.step}, {result.outcome}: {mutant.file}:{mutant.line}"]
    lines += [f"- {mutant.before}", f"+ {mutant.after}", *(f"shown: {place}" for place in result.shown)]
    return "\n    ".join(lines)


def show(results: list[Result]) -> None:
    console = Console(width=150, markup=False, highlight=False, emoji=False)
    mutated = [result for result in results if result.mutant]
    survivors = [result for result in mutated if not result.noticed]
    mislocated = [result for result in mutated if result.noticed and not result.shows_line]
    for title, listed in {"Survivors": survivors, "Noticed, but the line is not shown": mislocated}.items():
        console.rule(f"{title}: {len(listed)}")
        console.print(*map(described, listed), sep="\n", soft_wrap=True)
    unmutated = Table("unmutated", "outcome", "detail")
    for result in results:
        if not result.mutant:
            unmutated.add_row(result.subject, result.outcome, result.detail)
    console.print(unmutated)
    # Where the unmutated subject violates too, that verdict says nothing of the mutant.
    alarmed = {result.subject for result in results if result.noticed and not result.mutant}
    console.print(table_by("subject", lambda r: r.subject + " *" * (r.subject in alarmed), mutated))
    console.print(table_by("step", lambda result: result.mutant.step, mutated))
    if alarmed:
        console.print("* It violates before it is mutated, so its mutants may be noticed for that alone.")
