"""The report as plain data. Workers send its parts as JSON, so nothing here imports torch."""

import json
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from attnspec.core.clauses import clauses

FORMAT_VERSION = 1
STATUSES = ("fail", "hazard", "inconclusive", "pass", "unsupported")  # the first found speaks for a clause
EXIT_STATUS = {"conforms": 0, "violates": 1, "inconclusive": 2}


@dataclass(frozen=True, kw_only=True)
class Check:
    clause: str
    status: str
    cases: int = 0  # that the subject took and the law judged
    rejected: int = 0  # on which the subject raised
    rejection: str = ""  # its commonest error
    detail: str = ""
    needed: bool = False  # the subject cannot conform while this is undecided
    errored: bool = False  # the law itself raised
    worst_ratio: dict[str, float] = field(default_factory=dict)  # of error to bound, for each dtype
    counterexample: dict[str, Any] | None = None
    diagnosis: str | None = None
    location: list[str] = field(default_factory=list)  # file:line in the subject, the likeliest first
    source: list[dict[str, Any]] = field(default_factory=list)  # for each of those: file, cell, line and text
    same_cause_as: str | None = None  # the clause whose counterexample stands for this one too
    expected_failure: str | None = None  # the reason that the user gave
    reproducer: str | None = None  # a script that fails while the fault is there


@dataclass(frozen=True)
class Finding:
    check: Check
    also_breaks: list[str]  # clauses


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What binding and probing learnt about the subject."""

    kind: str
    roles: dict[str, str] = field(default_factory=dict)  # of each parameter that has one
    conventions: dict[str, str] = field(default_factory=dict)
    pinned_by: dict[str, str] = field(default_factory=dict)
    limits: dict[str, str] = field(default_factory=dict)
    unexercised: dict[str, list[str]] = field(default_factory=lambda: {"parameters": []})
    caveats: list[str] = field(default_factory=list)  # what the verdict does not cover
    partial: bool = False  # the audit was interrupted
    notes: list[str] = field(default_factory=list)
    layers: dict[str, dict[str, str]] = field(default_factory=dict)  # what was found in each distinct one
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Report(Profile):
    target: str
    name: str | None = None  # in pyproject.toml, if the command audited several targets
    seed: int
    effort: str
    strict: bool
    checks: list[Check]  # one for each clause

    @property
    def failures(self) -> list[Check]:
        failing = ("fail", "hazard") if self.strict else ("fail",)
        return [c for c in self.checks if c.status in failing and not c.expected_failure]

    @property
    def findings(self) -> list[Finding]:
        """One for each cause, failures before hazards, simplest first."""
        found = [c for c in self.checks if c.status in ("fail", "hazard")]
        leaders = sorted((c for c in found if not c.same_cause_as), key=lambda c: (c.status, size_of(c)))
        return [
            Finding(c, [other.clause for other in found if other.same_cause_as == c.clause]) for c in leaders
        ]

    @property
    def undecided(self) -> list[Check]:
        """The checks that keep an audit without failures from conforming."""
        return [c for c in self.checks if c.needed and c.status in ("unsupported", "inconclusive")]

    @property
    def verdict(self) -> str:
        return (
            "violates" if self.failures else "inconclusive" if self.undecided or self.partial else "conforms"
        )

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def counts(self) -> Counter[str]:
        return Counter(check.status for check in self.checks)

    def __getitem__(self, clause_id: str) -> Check:
        return {check.clause: check for check in self.checks}[clause_id]

    def to_json(self) -> str:
        document = {"format_version": FORMAT_VERSION, "verdict": self.verdict, **asdict(self)}
        for check in document["checks"]:
            del check["reproducer"]
        return json.dumps(finite(document), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as strings."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def by_clause(checks: list[Check], required: Collection[str] = ()) -> list[Check]:
    """One check for each clause, in the order of the specification."""
    groups: dict[str, list[Check]] = {clause_id: [] for clause_id in clauses()}
    for check in checks:
        groups.setdefault(check.clause, []).append(check)
    groups = {clause_id: group for clause_id, group in groups.items() if group or clause_id in required}
    of_no_law = Check(clause="", status="unsupported", detail="it is not a clause of this kind")
    wholes = (merged(group or [replace(of_no_law, clause=name)]) for name, group in groups.items())
    return [concluded(whole, required) for whole in wholes]


def merged(checks: list[Check]) -> Check:
    """One check from those of all the laws of a clause."""
    leader = min(checks, key=lambda c: (STATUSES.index(c.status), not c.errored, not c.detail, size_of(c)))
    ratios: dict[str, float] = {}
    for check in checks:
        for dtype, ratio in check.worst_ratio.items():
            ratios[dtype] = max(ratio, ratios.get(dtype, 0.0))
    remarks = dict.fromkeys(check.detail for check in checks if check.status == "pass" and check.detail)
    return replace(
        leader,
        detail="; ".join(remarks) if leader.status == "pass" else leader.detail,
        cases=sum(check.cases for check in checks),
        rejected=sum(check.rejected for check in checks),
        rejection=max(checks, key=lambda check: check.rejected).rejection,
        needed=any(check.needed for check in checks),
        worst_ratio=ratios,
    )


def concluded(check: Check, required: Collection[str]) -> Check:
    """The status of a whole clause. It passes only if most of its cases were taken."""
    if check.status == "pass" and check.rejected >= max(check.cases, 1):
        check = replace(check, status="inconclusive", detail=f"it {refused_share(check)}")
    if check.clause in required and check.status in ("unsupported", "inconclusive") and not check.errored:
        return replace(check, status="fail", detail=f"required, but {check.status}: {check.detail}")
    return check


def refused_share(check: Check) -> str:
    return (
        f"refused {check.rejected} of {check.rejected + check.cases} cases; most often it {check.rejection}"
    )


def size_of(check: Check) -> tuple[int, int]:
    """Orders counterexamples, simplest first."""
    example = check.counterexample or {}
    return len(example.get("calls", ())), example.get("work", 0) + len(example.get("case", ()))
