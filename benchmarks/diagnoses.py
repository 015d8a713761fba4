"""How many of the gallery's faults get a diagnosis that names their cause or their boundary."""

import argparse
import multiprocessing
import random
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice

from attnspec.core.generate import generate
from attnspec.core.laws import discover
from attnspec.core.options import KINDS
from attnspec.core.subject import Subject
from attnspec.run.diagnose import causes, verdict_of
from attnspec.run.inline import like_a_worker
from benchmarks.catch import entry_named
from gallery import entries
from gallery.diagnoses import LABELS
from gallery.judge import audit_until_failure, bound

GRADES = ("right", "uninformative", "wrong")
LAWS_SAMPLED, CASES_OUTSIDE, MOST_WORK = 16, 30, 20_000


@cache
def fresh_cases(kind, twin):
    """Small cases from another seed's audit of the right entry that a fault was made from."""
    subject, rng = bound(entry_named(kind, twin), seed=1, effort="quick"), random.Random(0)
    laws = [law for law in discover() if law.kind == kind and subject.limits.allow(*law.cases.needs)]
    laws = rng.sample(laws, min(LAWS_SAMPLED, len(laws)))
    cases = [case for law in laws for case in generate(law.cases, subject, law.name)]
    rng.shuffle(cases)
    return [case for case in cases if case.trace is None and case.work() < MOST_WORK]


def failure_outside(boundary, subject, entry):
    """A fresh case that the boundary excludes, and on which the oracle disagrees."""
    if (agrees := type(subject).assert_agrees) is Subject.assert_agrees:
        return None
    cases = filter(subject.takes, fresh_cases(entry.kind, (entry.twin or entry).name))
    outside = islice((case for case in cases if not boundary.holds(case)), CASES_OUTSIDE)
    return next((case for case in outside if verdict_of(agrees, subject, case)), None)


def graded(kind, name, audit=audit_until_failure):
    """The grade, the diagnosis, and the processor seconds that it took."""
    entry = entry_named(kind, name)
    checks = [check for check in audit(entry).checks if check.status == entry.expect]
    subject, laws = bound(entry), [law for law in discover() if law.kind == kind]
    with like_a_worker():
        started = time.process_time()
        boundary, (leader, *_) = next(causes(checks, laws, subject), (None, [None]))
        seconds, diagnosis = time.process_time() - started, leader and leader.diagnosis
        if boundary and boundary.texts and (case := failure_outside(boundary, subject, entry)):
            return "wrong", f"{diagnosis} [but it fails on {case.recipe()}]", seconds
    return LABELS[kind, name].grade(diagnosis), diagnosis, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these entries instead of all")
    asked = parser.parse_args()
    kinds = [asked.kind] if asked.kind else KINDS
    chosen = [(kind, entry.name) for kind in kinds for entry in entries(kind) if entry.fault]
    if unknown := set(asked.only or ()) - {name for _, name in chosen}:
        parser.error(f"the gallery has no fault named {', '.join(sorted(unknown))}")
    chosen = [(kind, name) for kind, name in chosen if not asked.only or name in asked.only]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(chosen, pool.map(graded, *zip(*chosen, strict=True)), strict=True))
    for (kind, name), (grade, diagnosis, _) in results.items():
        if grade != "right" or asked.only:
            print(f"{grade}: {kind} {name}: {diagnosis}")
    for kind in dict.fromkeys(kind for kind, _ in chosen):
        counts = Counter(grade for (of, _), (grade, *_) in results.items() if of == kind)
        print(f"{kind}: {', '.join(f'{counts[grade]} {grade}' for grade in GRADES)}")
    seconds = sorted(seconds for *_, seconds in results.values())
    print(f"seconds for a diagnosis: median {seconds[len(seconds) // 2]:.2f}, most {seconds[-1]:.2f}")


if __name__ == "__main__":
    main()
