"""Runs one law on one subject and gives the result its status."""

import traceback
from collections import Counter
from dataclasses import replace
from typing import Any

from attnspec.core.cases import Case
from attnspec.core.clauses import clause
from attnspec.core.errors import DeviceLost, Discard, OutOfMemory, Rejected, Undecided
from attnspec.core.laws import Law, discover
from attnspec.core.subject import Subject
from attnspec.core.trial import trial
from attnspec.report.model import Check, merged
from attnspec.search.covering import generate
from attnspec.search.shrinking import shrink


def check(law: Law, subject: Subject, *, shrunk: bool = True) -> Check:
    """All the parts of a law, up to the first that finds something."""
    results: list[Check] = []
    for part in law.parts(subject.options.effort):
        results.append(check_part(law, subject, part, shrunk=shrunk))
        if results[-1].status in ("fail", "hazard"):
            break
    return merged(results)


def check_part(law: Law, subject: Subject, part: int, *, shrunk: bool = True) -> Check:
    try:
        result = LawRun(law, subject).check(part, shrunk)
    except Undecided as doubt:
        return Check(clause=law.clause, status="inconclusive", detail=str(doubt))
    except DeviceLost:
        raise
    except Exception:
        detail = f"the law {law.name} itself raised:\n{traceback.format_exc(limit=-3)}"
        return Check(clause=law.clause, status="inconclusive", detail=detail, errored=True)
    missing = [reason for name in subject.options.require if (reason := unmet(name, law, subject))]
    if missing and result.status != "fail":
        return replace(result, status="fail", detail=f"required, but unsupported: {missing[0]}")
    return result


def unmet(feature: str, law: Law, subject: Subject) -> str | None:
    """Why a required feature fails this law: the laws that need it answer for it, or else the core ones."""
    reason = subject.limits.reason_against([feature, *subject.implies.get(feature, ())])
    if reason is None or feature in law.cases.needs:
        return reason
    needed = any(feature in other.cases.needs for other in discover() if other.kind == subject.kind)
    return reason if clause(law.clause).core and not needed else None


class LawRun:
    def __init__(self, law: Law, subject: Subject) -> None:
        self.law, self.subject = law, subject
        self.judged = 0
        self.sharp = False
        self.rejections: Counter[str] = Counter()
        self.remark = ""
        self.worst_ratio: dict[str, float] = {}
        self.failures: dict[Case, dict[str, Any]] = {}

    def check(self, part: int, shrunk: bool) -> Check:
        space = self.law.cases
        if reason := self.subject.limits.reason_against(space.needs):
            return self.result("unsupported", reason)
        if space.deep_only and self.subject.options.effort != "deep":
            return self.result("unsupported", "only --effort deep runs it")
        for case in generate(space, self.subject, self.law.name, part):
            if self.fails(case):
                status = "fail" if clause(self.law.clause).level == "MUST" else "hazard"
                found = self.result(status, "")  # counted before shrinking adds its own trials
                example = self.failures[shrink(case, space, self.subject, self.fails) if shrunk else case]
                diagnosis = example.pop("diagnosis", None)
                return replace(found, detail=example["message"], counterexample=example, diagnosis=diagnosis)
        if self.sharp:
            return self.result("pass", self.remark)
        if self.judged:
            return self.result("inconclusive", "every bound was too loose to tell; try a finer --dtype")
        if self.rejections:
            return self.result("unsupported", self.rejections.most_common(1)[0][0])
        return self.result("unsupported", "no case for this clause lies inside the subject's limits")

    def fails(self, case: Case) -> bool:
        with trial(case) as seen:
            try:
                self.law.body(self.subject, case)
            except Discard:
                return False
            except Rejected as rejection:
                self.rejections[str(rejection)] += 1
                if isinstance(rejection, OutOfMemory) and not self.remark:
                    self.remark = f"ran out of memory on {case.recipe()}"
                return False
            except AssertionError as violation:
                self.failures[case] = {
                    "message": str(violation) or traceback.extract_tb(violation.__traceback__)[-1].line,
                    "law": self.law.name,
                    "case": case.recipe(),
                    "work": case.work(),
                    "calls": seen.calls[-3:],
                    **getattr(violation, "evidence", {}),
                }
        self.judged += 1
        if case in self.failures:
            return True
        self.remark = seen.remark or self.remark
        self.sharp |= seen.sharp is not False
        self.worst_ratio[case.dtype] = max(seen.worst_ratio, self.worst_ratio.get(case.dtype, 0.0))
        return False

    def result(self, status: str, detail: str) -> Check:
        return Check(
            clause=self.law.clause,
            status=status,
            detail=detail,
            cases=self.judged,
            rejected=self.rejections.total(),
            worst_ratio=dict(self.worst_ratio),
        )
