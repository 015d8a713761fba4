"""Runs the audits and the reproducers, each in a process of its own."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from field.rows import Fault, Row

ROOT = Path(__file__).parents[1]
VERSIONS = (
    "import sys, importlib.metadata as m; print(', '.join(f'{p} {m.version(p)}' for p in sys.argv[1:]))"
)
# With this entry, importing attnspec raises.
ALONE = "import runpy, sys; sys.modules['attnspec'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


class NoEvidence(Exception):
    """An audit reached no verdict, or a reproducer broke before it could show anything."""


@dataclass(frozen=True)
class Evidence:
    row: Row
    report: dict[str, Any]
    versions: str
    reproduced: list[Fault]

    def checks(self, status: str) -> list[dict[str, Any]]:
        return [check for check in self.report["checks"] if check["status"] == status]

    def findings(self, status: str) -> list[dict[str, Any]]:
        return [check for check in self.checks(status) if not check["same_cause_as"]]

    def clauses_of(self, fault: Fault) -> list[str]:
        return [c["clause"] for c in self.checks("fail") + self.checks("hazard") if fault.explains(c)]

    @property
    def missed(self) -> list[Fault]:
        return [fault for fault in self.reproduced if fault.shown_by and not self.clauses_of(fault)]

    @property
    def mended(self) -> list[Fault]:
        return [fault for fault in self.row.faults if fault not in self.reproduced]

    def unexplained(self, status: str) -> list[dict[str, Any]]:
        return [c for c in self.findings(status) if not any(fault.explains(c) for fault in self.reproduced)]


def gather(row: Row, python: str, reports: Path, jobs: int) -> Evidence:
    report = audit(row, python, reports / f"{row.name}.json", jobs)
    versions = run(python, "-c", VERSIONS, *row.packages).stdout.strip()
    return Evidence(row, report, versions, [fault for fault in row.faults if reproduces(fault, python)])


def audit(row: Row, python: str, file: Path, jobs: int) -> Any:
    said = f"See {file}."
    if not file.exists():
        options = ["--effort", "quick", "--jobs", str(jobs), "--json", str(file)]
        ran = run(python, "-m", "attnspec", "audit", row.target, *options)
        said = ran.stdout + ran.stderr
    report = json.loads(file.read_text(encoding="utf-8")) if file.exists() else None
    if not report or report["verdict"] == "inconclusive" or report["partial"]:
        raise NoEvidence(f"{row.target} could not be audited. {said}")
    return report


def reproduces(fault: Fault, python: str) -> bool:
    ran = run(python, "-c", ALONE, fault.script)
    if ran.returncode and not any(line.startswith(fault.raises) for line in ran.stderr.splitlines()):
        raise NoEvidence(f"{fault.script} should pass or raise {fault.raises}.\n{ran.stderr}")
    return ran.returncode != 0


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8", check=False)
