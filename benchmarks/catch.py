"""Faults caught and false alarms on the gallery, for attnspec and for the rules of its peers."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.console import Console
from rich.table import Table

from attnspec.core.kind import kinds
from attnspec.core.options import EFFORTS
from attnspec.loading.discovery import discover
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from benchmarks.peers import RULES
from gallery import entries
from gallery.judge import audits_until_failure, bound, worst_finding


def entry_named(kind, name):
    return next(entry for entry in entries(kind) if entry.name == name)


def by_attnspec(kind, effort, seeds, name):
    """For each seed, whether the verdict is the known one; and the clauses that found something."""
    if not seeds:
        return [], set()
    entry = entry_named(kind, name)
    reports = list(audits_until_failure(entry, range(seeds), effort=effort))
    correct = [worst_finding(r) == entry.expect if entry.fault else r.verdict == "conforms" for r in reports]
    if not all(correct):
        print(f"{name}: wrong on {correct.count(False)} of {seeds} seeds", file=sys.stderr)
    return correct, {c.clause for r in reports for c in r.checks if c.status in ("fail", "hazard")}


def by_peers(kind, name):
    """For each peer, whether its verdict is the known one."""
    entry = entry_named(kind, name)
    subject = bound(entry)
    with like_a_worker():
        correct = {peer: rule(subject) == (entry.fault is None) for peer, rule in RULES[kind].items()}
    print(f"{name}: judged rightly by {[peer for peer in correct if correct[peer]]}", file=sys.stderr)
    return correct


def idle_among(kind, effort, names, clauses):
    """Those of `clauses` that find nothing in any of these entries."""
    idle = set(clauses)
    for name in names:
        if idle:
            subject = bound(entry_named(kind, name), effort=effort)
            with like_a_worker():
                results = [check(law, subject) for law in discover() if law.clause in idle]
            idle -= {result.clause for result in results if result.status in ("fail", "hazard")}
    return idle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=list(kinds()), default="attention")
    parser.add_argument("--seeds", type=int, default=1, help="0 runs the peers alone")
    parser.add_argument("--effort", choices=EFFORTS, default="standard")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these entries instead of all")
    parser.add_argument("--faulty", action="store_true", help="leave out the right entries")
    parser.add_argument("--clauses", action="store_true", help="also name the clauses that catch nothing")
    asked = parser.parse_args()
    chosen = [entry for entry in entries(asked.kind) if not asked.only or entry.name in asked.only]
    chosen = [entry for entry in chosen if entry.fault or not asked.faulty]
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
        results = list(pool.map(partial(by_attnspec, asked.kind, asked.effort, asked.seeds), names))
        catching.update(*(found for n, (_, found) in zip(names, results, strict=True) if n in faulty))
        for seed in range(asked.seeds):
            errors = add_row(f"attnspec, seed {seed}", [correct[seed] for correct, _ in results])
            notes += [f"seed {seed}, {what}: {', '.join(which)}" for what, which in errors.items() if which]
        if asked.kind in RULES and not asked.no_peers:
            verdicts = list(pool.map(partial(by_peers, asked.kind), names))
            for peer in RULES[asked.kind]:
                add_row(peer, [correct[peer] for correct in verdicts])
        Console().print(table, *notes, sep="\n")
        if asked.clauses:  # an audit stopped at its first failure, so the other clauses still get their turn
            untried = {law.clause for law in discover() if law.kind == asked.kind} - catching
            halves = pool.map(
                partial(idle_among, asked.kind, asked.effort, clauses=untried), [faulty[::2], faulty[1::2]]
            )
            print(f"clauses that catch no fault: {', '.join(sorted(set.intersection(*halves))) or 'none'}")


if __name__ == "__main__":
    main()
