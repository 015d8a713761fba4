"""Mutates installed libraries' attention by one step at a time, and audits each mutant with no reference."""

import argparse
import importlib
import importlib.util
import os
import random
import sys
from pathlib import Path

import torch

from benchmarks.mutants.auditing import audited_apart
from benchmarks.mutants.counting import counted_mutants
from benchmarks.mutants.tally import as_json, show


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutants", description=__doc__)
    parser.add_argument("--unseen", action="store_true", help="the subjects that are kept for the last run")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these subjects instead of all")
    parser.add_argument("--most", type=positive, metavar="N", help="sample this many mutants of each")
    parser.add_argument("--jobs", type=positive, default=2, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the sample")
    parser.add_argument("--timeout", type=positive, default=300, metavar="SECONDS", help="of each audit")
    parser.add_argument("--out", type=Path, default=os.devnull, metavar="FILE.jsonl", help="is appended to")
    asked = parser.parse_args()
    subjects = importlib.import_module(f"{__package__}.{'unseen' if asked.unseen else 'subjects'}").SUBJECTS
    if unknown := set(asked.only or ()) - {subject.name for subject in subjects}:
        parser.error(f"there is no subject {', '.join(sorted(unknown))}")
    subjects = [subject for subject in subjects if not asked.only or subject.name in asked.only]
    if missing := {s.distribution for s in subjects if not importlib.util.find_spec(s.package)}:
        parser.error(f"these subjects need: pip install {' '.join(sorted(missing))}")

    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    importlib.import_module("attnspec.run.inline")  # once, not in each child
    results = []
    with asked.out.open("a") as out:
        for subject in subjects:
            counted = counted_mutants(subject)
            size = min(asked.most or len(counted), len(counted))
            sample = random.Random(f"{asked.seed} {subject.name}").sample(counted, size)
            print(f"{subject.name}: auditing {size} of {len(counted)} mutants", file=sys.stderr)
            for result in audited_apart(subject, [None, *sample], asked.jobs, asked.timeout):
                print(as_json(result), file=out, flush=True)
                results.append(result)
    show(results)


if __name__ == "__main__":
    main()
