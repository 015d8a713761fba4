"""Runs every law on the gallery's right implementations, seed after seed, until enough cases have run.

    python -m benchmarks.false_alarms [--kind attention] [--cases 1000000] [--small]

With --small, every seed but the first keeps to cases of a few thousand elements, which are quicker.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import count

import typer
from rich.console import Console
from rich.table import Table

from attnspec.loading.discovery import discover
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from gallery import entries
from gallery.judge import bound

FIRST_SEED = 1000  # far from the seeds that the tests use
SMALL_WORK = 3000


@cache
def subject_of(kind, index):
    return bound(entries(kind)[index])


def checks_of(kind, seed, most_work, index):
    subject = subject_of(kind, index)
    subject.options, subject.limits.most_work = replace(subject.options, seed=seed), most_work
    with like_a_worker():
        return [check(law, subject) for law in discover() if law.kind == kind]


def main(kind: str = "attention", cases: int = 1_000_000, small: bool = False, jobs: int = 2):
    right = {index: entry.name for index, entry in enumerate(entries(kind)) if not entry.fault}
    tally, worst = Counter(), {}
    with ProcessPoolExecutor(jobs) as pool:
        for seed in count(FIRST_SEED):
            most_work = SMALL_WORK if small and seed > FIRST_SEED else sys.maxsize
            results = pool.map(partial(checks_of, kind, seed, most_work), right)
            for name, checks in zip(right.values(), results, strict=True):
                for found in checks:
                    tally["cases"] += found.cases
                    if found.status == "fail" or found.errored:
                        tally["alarms"] += 1
                        print(name, seed, found.clause, found.detail, found.counterexample, flush=True)
                    for dtype, ratio in found.worst_ratio.items():
                        worst[dtype] = max(worst.get(dtype, (0.0, "")), (ratio, f"{name}, {found.clause}"))
            print(f"seed {seed}: {tally['cases']:,} cases so far; worst {worst}", file=sys.stderr)
            if tally["cases"] >= cases:
                break
    table = Table("dtype", "worst error/bound", "where")
    for dtype, (ratio, where) in sorted(worst.items()):
        table.add_row(dtype, f"{ratio:.2f}", where)
    Console().print(table)
    print(f"{tally['alarms']} false alarms in {tally['cases']:,} cases on {len(right)} implementations")
    raise typer.Exit(bool(tally["alarms"]))


if __name__ == "__main__":
    typer.run(main)
