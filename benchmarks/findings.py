"""Whether each fault of the gallery gets a true diagnosis and a working reproducer from a whole audit."""

import argparse
import json
import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import median

from attnspec.core.kind import kinds
from attnspec.core.subject import Subject
from attnspec.diagnose.grouping import causes, verdict_of, with_equal_messages_joined
from attnspec.loading.discovery import discover, laws_for
from attnspec.report.model import Check, by_clause
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.run.rivals import with_broken_promises
from attnspec.search.covering import generate
from benchmarks.catch import entry_named
from gallery import entries
from gallery.diagnoses import LABELS
from gallery.judge import bound
from gallery.reproduce import outcome

GRADES = ("right", "uninformative", "wrong")
LAWS_SAMPLED, CASES_OUTSIDE, MOST_WORK = 16, 30, 20_000


def undiagnosed(subject, laws, file):
    if file and file.exists():
        return [Check(**found) for found in json.loads(file.read_text())]
    checks = by_clause([check(law, subject) for law in laws])
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([asdict(found) for found in checks]))
    return checks


@cache
def fresh_cases(kind, twin):
    """Small cases from another seed's audit of the right entry that a fault was made from."""
    subject, rng = bound(entry_named(kind, twin), seed=1), random.Random(0)
    laws = [law for law in discover() if law.kind == kind and subject.limits.allow(*law.cases.needs)]
    laws = rng.sample(laws, min(LAWS_SAMPLED, len(laws)))
    cases = [case for law in laws for case in generate(law.cases, subject, law.name)]
    rng.shuffle(cases)
    return [case for case in cases if case.trace is None and case.work() < MOST_WORK]


def failure_outside(boundaries, subject, entry):
    """A fresh case that every boundary excludes, and on which the oracle disagrees."""
    if (agrees := type(subject).assert_agrees) is Subject.assert_agrees:
        return None
    cases = filter(subject.takes, fresh_cases(entry.kind, entry.twin.name))
    outside = (case for case in cases if not any(boundary.holds(case) for boundary in boundaries))
    return next((case for case in islice(outside, CASES_OUTSIDE) if verdict_of(agrees, subject, case)), None)


def judged(asked, kind, name):
    """The grade of all the findings together, their number, and each one's script and its problem."""
    entry, laws = entry_named(kind, name), laws_for(kind)
    subject = bound(entry)
    with like_a_worker():
        checks = undiagnosed(subject, laws, asked.cache and asked.cache / f"{kind}-{name}.json")
        checks = [one for one in with_broken_promises(checks, laws, subject) if one.status == entry.expect]
        groups = list(causes(checks, laws, subject))
        done = {one.clause: one for _, group in groups for one in group}
        is_bounded = len(done) == len(checks)  # an error or a broken promise has no boundary
        escaped = is_bounded and failure_outside([boundary for boundary, _ in groups], subject, entry)
    checks = with_equal_messages_joined([done.get(one.clause, one) for one in checks])
    leaders = [one for one in checks if not one.same_cause_as]
    grades = {LABELS[kind, name].grade(leader.diagnosis) for leader in leaders} | {escaped and "wrong"}
    grade = next((grade for grade in ("wrong", "right") if grade in grades), "uninformative")
    scripts = [] if asked.no_reproducers else [outcome(entry, leader) for leader in leaders]
    problems = [problem for _, problem in scripts if problem]
    if grade != "right" or problems or asked.only:
        beyond = [f"but it fails on {escaped.recipe()}"] if escaped else []
        told = [*(leader.diagnosis for leader in leaders), *beyond, *problems]
        print(f"{grade}: {kind} {name}", *told, sep="\n    ", flush=True)
    return grade, len(leaders), scripts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=list(kinds()), nargs="+", default=list(kinds()))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these faults instead of all")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the undiagnosed checks between runs")
    parser.add_argument("--no-reproducers", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    asked = parser.parse_args()
    faults = {kind: [entry.name for entry in entries(kind) if entry.fault] for kind in asked.kind}
    if unknown := set(asked.only or ()).difference(*faults.values()):
        parser.error(f"the gallery has no fault named {', '.join(sorted(unknown))}")
    with ProcessPoolExecutor(asked.jobs, multiprocessing.get_context("spawn")) as pool:
        for kind, names in faults.items():
            if names := [name for name in names if not asked.only or name in asked.only]:
                grades, counts, scripts = zip(*pool.map(partial(judged, asked, kind), names), strict=True)
                tally = ", ".join(f"{Counter(grades)[grade]} {grade}" for grade in GRADES)
                print(f"{kind}: {tally}; {counts.count(1)} of {len(names)} are one finding", flush=True)
                if sizes := [len(script) for each in scripts for script, problem in each if not problem]:
                    print(
                        f"{kind}: {len(sizes)} of {sum(counts)} reproducers fail on the fault and pass on "
                        f"the twin; median {median(sizes):,.0f} characters, most {max(sizes):,}"
                    )


if __name__ == "__main__":
    main()
