"""Audits released libraries, runs the reproducers of their faults, and writes docs/field.md."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from field.evidence import ROOT, Evidence, NoEvidence, gather
from field.page import page
from field.rows import ROWS


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m field", description=__doc__)
    add = parser.add_argument
    add("--open-clip-python", metavar="PYTHON", help="one that has open_clip and attnspec")
    add("--check", action="store_true", help="write nothing, and only warn of what a new release may change")
    add("--jobs", type=int, default=os.cpu_count(), help="worker processes for each audit")
    add("--reports", type=Path, metavar="DIR", help="keep the JSON reports here, and reuse those that it has")
    arguments = parser.parse_args()
    if arguments.open_clip_python is None:
        if not arguments.check:
            parser.error("the page has a row for open_clip, so writing it needs --open-clip-python")
        return arguments
    arguments.open_clip_python = Path(arguments.open_clip_python).absolute()  # a venv's link must stay a link
    if not arguments.open_clip_python.is_file():
        parser.error(f"there is no {arguments.open_clip_python}")
    return arguments


def regressions(one: Evidence) -> list[str]:
    return [f"{fault.name} still fails, but the audit no longer finds it" for fault in one.missed]


def news(one: Evidence) -> list[str]:
    """What a library's next release can bring about by itself."""
    return [
        *(f"{fault.name} no longer fails" for fault in one.mended),
        *(f"{c['clause']} fails with no reproducer: {c['detail']}" for c in one.unexplained("fail")),
    ]


def main() -> int:
    arguments, evidence, failed = parse(), [], False
    with tempfile.TemporaryDirectory() as scratch:
        reports = (arguments.reports or Path(scratch)).absolute()
        reports.mkdir(parents=True, exist_ok=True)
        for row in (row for row in ROWS if row.in_check or not arguments.check):
            python = arguments.open_clip_python if "open_clip_torch" in row.packages else sys.executable
            if python is None:
                print(f"{row.title}: left out, with no --open-clip-python", flush=True)
                continue
            try:
                evidence.append(one := gather(row, str(python), reports, arguments.jobs))
                print(f"{row.title} ({one.versions}): {one.report['verdict']}", flush=True)
                errors, warnings = regressions(one), news(one)
            except NoEvidence as error:
                errors, warnings = [str(error)], []
            if not arguments.check:
                errors, warnings = errors + warnings, []
            for line in [*(f"error: {e}" for e in errors), *(f"warning: {w}" for w in warnings)]:
                print(f"  {line}", file=sys.stderr)
            failed |= bool(errors)
    if not (failed or arguments.check):
        (ROOT / "docs" / "field.md").write_text(page(evidence), encoding="utf-8")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
