"""Whether the reproducer of each gallery fault fails on that fault and passes on its right twin."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from attnspec.core.options import KINDS
from attnspec.report.model import Check
from gallery import entries
from gallery.reproduce import finding, outcome


def cached_finding(entry, folder):
    if folder is None:
        return finding(entry)
    path = folder / f"{entry.kind}-{entry.name}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(finding(entry))))
    return Check(**json.loads(path.read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these faults instead of all")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the findings between runs")
    asked = parser.parse_args()
    for kind in asked.kind:
        faults = [e for e in entries(kind) if e.fault and (not asked.only or e.name in asked.only)]
        sizes = []
        for entry in faults:
            script, problem = outcome(entry, cached_finding(entry, asked.cache))
            if problem:
                print(f"  {entry.name}: {problem}", flush=True)
            else:
                sizes.append(len(script))
        lengths = (
            f"; median {sorted(sizes)[len(sizes) // 2]:,} characters, most {max(sizes):,}" if sizes else ""
        )
        print(
            f"{kind}: {len(sizes)} of {len(faults)} fail on the fault and pass on the twin{lengths}",
            flush=True,
        )


if __name__ == "__main__":
    main()
