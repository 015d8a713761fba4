"""Audits the gallery's right implementations, seed after seed, until a number of cases has run.

python -m benchmarks.false_alarms [--kind attention] [--cases 1000000]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import count, repeat

import typer
from rich.console import Console
from rich.table import Table

import attnspec
from gallery import entries

FIRST_SEED = 1000  # far from the seeds that the tests use


def audit(kind: str, index: int, seed: int) -> attnspec.Report:
    entry = entries(kind)[index]
    return attnspec.audit(entry.subject, **entry.options, seed=seed)


def main(kind: str = "attention", cases: int = 1_000_000, jobs: int = 2) -> None:
    right = {index: entry.name for index, entry in enumerate(entries(kind)) if not entry.fault}
    tally: Counter[str] = Counter()
    worst: dict[str, tuple[float, str]] = {}
    with ProcessPoolExecutor(jobs) as pool:
        for seed in count(FIRST_SEED):
            for name, report in zip(
                right.values(), pool.map(audit, repeat(kind), right, repeat(seed)), strict=True
            ):
                if report.verdict != "conforms":
                    tally["false alarms"] += 1
                    print(
                        name,
                        seed,
                        [(c.clause, c.detail) for c in report.failures + report.undecided],
                        flush=True,
                    )
                for check in report.checks:
                    tally["cases"] += check.cases
                    for dtype, ratio in check.worst_ratio.items():
                        worst[dtype] = max(worst.get(dtype, (0.0, "")), (ratio, f"{name}, {check.clause}"))
            print(f"seed {seed}: {tally['cases']:,} cases so far; worst {worst}", file=sys.stderr)
            if tally["cases"] >= cases:
                break
    table = Table("dtype", "worst error/bound", "where")
    for dtype, (ratio, where) in sorted(worst.items()):
        table.add_row(dtype, f"{ratio:.2f}", where)
    Console().print(table)
    print(f"{tally['false alarms']} false alarms in {tally['cases']:,} cases on {len(right)} implementations")
    raise typer.Exit(bool(tally["false alarms"]))


if __name__ == "__main__":
    typer.run(main)
