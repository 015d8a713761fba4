"""Faults caught and false alarms on the gallery, for attnspec and for the rules of its peers."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.console import Console
from rich.table import Table

from attnspec.core.errors import AuditError
from attnspec.core.laws import discover
from attnspec.core.options import EFFORTS, KINDS, Options
from attnspec.run.bind import bind
from attnspec.run.inline import like_a_worker
from benchmarks.peers import RULES
from gallery import entries
from gallery.judge import BROAD, audit_until_failure, worst_finding


def entry_named(kind, name):
    return next(entry for entry in entries(kind) if entry.name == name)


def by_attnspec(kind, effort, seed, name, first):
    """Whether the verdict is the known one, and the clauses that found something."""
    entry = entry_named(kind, name)
    try:
        report = audit_until_failure(entry, seed=seed, effort=effort, first=first or BROAD)
    except AuditError:
        return False, set()
    correct = worst_finding(report) == entry.expect if entry.fault else report.verdict == "conforms"
    return correct, {check.clause for check in report.checks if check.status in ("fail", "hazard")}


def by_peer(kind, peer, name):
    """Whether the peer's verdict is the known one."""
    entry = entry_named(kind, name)
    with like_a_worker():
        return RULES[kind][peer](bind(entry.subject, Options(**entry.options))) == (entry.fault is None)


def catches_any(kind, effort, names, clause):
    reports = (audit_until_failure(entry_named(kind, n), effort=effort, clauses=[clause]) for n in names)
    return any(map(worst_finding, reports))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default="attention")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--effort", choices=EFFORTS, default="standard")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these entries instead of all")
    asked = parser.parse_args()
    chosen = [entry for entry in entries(asked.kind) if not asked.only or entry.name in asked.only]
    names, faulty = [entry.name for entry in chosen], [entry.name for entry in chosen if entry.fault]
    if unknown := set(asked.only or ()) - set(names):
        parser.error(f"the gallery has no {', '.join(sorted(unknown))}")
    table, notes, catching = Table("check", "faults caught", "false alarms"), [], set()

    def add_row(label, correct):
        wrong = [name for name, is_correct in zip(names, correct, strict=True) if not is_correct]
        missed, alarms = [n for n in wrong if n in faulty], [n for n in wrong if n not in faulty]
        caught = len(faulty) - len(missed)
        table.add_row(label, f"{caught} of {len(faulty)}", f"{len(alarms)} of {len(names) - len(faulty)}")
        return {"missed": missed, "false alarms": alarms}

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = [(False, set())] * len(names)
        for seed in range(asked.seeds):
            # The order of the laws changes no verdict, so start with those that caught each entry last time.
            hints = [found for _, found in results]
            results = list(pool.map(partial(by_attnspec, asked.kind, asked.effort, seed), names, hints))
            errors = add_row(f"attnspec, seed {seed}", [correct for correct, _ in results])
            notes += [f"seed {seed}, {what}: {', '.join(which)}" for what, which in errors.items() if which]
            print(f"seed {seed}: {errors}", file=sys.stderr)
            catching.update(*(found for n, (_, found) in zip(names, results, strict=True) if n in faulty))
        for peer in () if asked.no_peers else RULES.get(asked.kind, ()):
            add_row(peer, pool.map(partial(by_peer, asked.kind, peer), names))
        # An audit stopped at its first failure, so the other clauses still get their turn.
        untried = sorted({law.clause for law in discover() if law.kind == asked.kind} - catching)
        useful = pool.map(partial(catches_any, asked.kind, asked.effort, faulty), untried)
        idle = [clause for clause, catches in zip(untried, useful, strict=True) if not catches]
    Console().print(table, *notes, f"clauses that catch no fault: {', '.join(idle) or 'none'}", sep="\n")


if __name__ == "__main__":
    main()
