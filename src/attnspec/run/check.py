"""Runs one law on one subject and gives the result its status."""

import traceback
from collections import Counter
from dataclasses import replace
from typing import Any

from attnspec.core.cases import Case
from attnspec.core.clauses import clause
from attnspec.core.errors import DeviceLost, Discard, OutOfMemory, Rejected, Undecided, Violation
from attnspec.core.laws import EVERY_KIND, Law
from attnspec.core.raising import evidence_of_raising, is_our_slip
from attnspec.core.reasons import Reason, Source
from attnspec.core.subject import Subject
from attnspec.core.trial import Trial, trial
from attnspec.loading.discovery import laws_for
from attnspec.report.model import Check, merged
from attnspec.search.covering import generate
from attnspec.search.fitting import fit_to_what_is_owed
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
        is_of_contract = law.kind == EVERY_KIND
        result = check_contract(law, subject) if is_of_contract else LawRun(law, subject).check(part, shrunk)
    except Undecided as doubt:
        result = Check(clause=law.clause, status="inconclusive", detail=str(doubt))
    except DeviceLost:
        raise
    except Exception:
        detail = f"the law {law.name} itself raised:\n{traceback.format_exc(limit=-3)}"
        return Check(clause=law.clause, status="inconclusive", detail=detail, errored=True, needed=True)
    missing = [reason for name in subject.options.require if (reason := unmet(name, law, subject))]
    if missing and result.status != "fail":
        result = replace(result, status="fail", detail=f"required, but unsupported: {missing[0]}")
    return replace(result, needed=is_needed(law, subject))


def is_needed(law: Law, subject: Subject) -> bool:
    """Whether the subject can conform only once this law's clause is decided."""
    if any(offer.clause == law.clause and not subject.limit_on(offer.feature) for offer in subject.offers):
        return True
    excuses = (why.source for features, why in subject.limits.refused.items() if features <= law.cases.needs)
    return clause(law.clause).core and {Source.USER, Source.DECLARATION, Source.FIT}.isdisjoint(excuses)


def unmet(name: str, law: Law, subject: Subject) -> str | None:
    """Why something required fails this law: the laws that need it answer for it, or else the core ones."""
    feature = next((offer.feature for offer in subject.offers if offer.name == name), name)
    if (limit := subject.limit_on(feature)) is None or law.kind == EVERY_KIND:
        return None
    has_laws = any(feature in other.cases.needs for other in laws_for(subject.kind))
    return str(limit) if feature in law.cases.needs or (clause(law.clause).core and not has_laws) else None


def status_of_breaking(law: Law) -> str:
    return "fail" if clause(law.clause).level == "MUST" else "hazard"


def check_contract(law: Law, subject: Subject) -> Check:
    """A law of every kind has no cases. It reads what probing found."""
    try:
        law.body(subject, subject.contract())
    except Discard as reason:
        return Check(clause=law.clause, status="unsupported", detail=str(reason))
    except Violation as violation:
        evidence = dict(violation.evidence)
        return Check(
            clause=law.clause,
            status=status_of_breaking(law),
            detail=str(violation),
            diagnosis=evidence.pop("diagnosis", None),
            location=evidence.pop("location", []),
            counterexample={"message": str(violation), **evidence} if "case" in evidence else None,
        )
    return Check(clause=law.clause, status="pass")


class LawRun:
    def __init__(self, law: Law, subject: Subject) -> None:
        self.law, self.subject = law, subject
        self.judged = 0
        self.sharp = False
        self.rejections: Counter[str] = Counter()
        self.remark = ""
        self.worst_ratio: dict[str, float] = {}
        self.failures: dict[Case, dict[str, Any]] = {}
        self.accidents: set[Case] = set()  # on features that it never offered

    def check(self, part: int, shrunk: bool) -> Check:
        space = self.law.cases
        if limit := self.subject.limits.against(space.needs):
            return self.result("unsupported", str(limit))
        if space.deep_only and self.subject.options.effort != "deep":
            return self.result("unsupported", "only --effort deep runs it")
        for case in generate(space, self.subject, self.law.name, part):
            if failing := self.failure_near(case):
                found = self.result(status_of_breaking(self.law), "")  # before shrinking adds its own trials
                example = self.failures[
                    shrink(failing, space, self.subject, self.fails) if shrunk else failing
                ]
                diagnosis, location = example.pop("diagnosis", None), example.pop("location", [])
                return replace(
                    found,
                    detail=example["message"],
                    counterexample=example,
                    diagnosis=diagnosis,
                    location=location,
                )
        if self.sharp:
            return self.result("pass", self.remark)
        if self.judged:
            return self.result("inconclusive", "no case could tell right from wrong; try a finer --dtype")
        if self.rejections:
            return self.result("unsupported", self.rejections.most_common(1)[0][0])
        return self.result("unsupported", "no case for this clause lies inside the subject's limits")

    def failure_near(self, case: Case) -> Case | None:
        """The case if it fails. If it meets an accident, a like one with only what is owed may fail too."""
        if self.fails(case):
            return case
        owed = fit_to_what_is_owed(self.subject, case, self.law.cases) if case in self.accidents else None
        return owed if owed and self.fails(owed) else None

    def fails(self, case: Case) -> bool:
        with trial(case) as seen:
            try:
                self.law.body(self.subject, case)
            except Discard:
                return False
            except Rejected as rejection:
                if not self.is_a_failure(rejection.reason, case):
                    self.note(rejection, case)
                    return False
                self.keep(case, seen, f"it {rejection.reason.text}", evidence_of_raising(rejection.reason))
            except AssertionError as violation:
                if is_our_slip(violation):
                    raise
                message = str(violation) or traceback.extract_tb(violation.__traceback__)[-1].line or ""
                self.keep(case, seen, message, getattr(violation, "evidence", {}))
        self.judged += 1
        if case in self.failures:
            return True
        self.remark = seen.remark or self.remark
        self.sharp |= seen.sharp is not False
        self.worst_ratio[case.dtype] = max(seen.worst_ratio, self.worst_ratio.get(case.dtype, 0.0))
        return False

    def is_a_failure(self, reason: Reason, case: Case) -> bool:
        """Probing saw each feature of the case work, so our call is not what is wrong."""
        is_owed = case.trace is None and case.features().keys() <= self.subject.owed  # a trace brings its own
        return reason.source is Source.FAULT or (reason.source is Source.ACCIDENT and is_owed)

    def note(self, rejection: Rejected, case: Case) -> None:
        self.rejections[str(rejection)] += 1
        if rejection.reason.source is Source.ACCIDENT:
            self.accidents.add(case)
        if isinstance(rejection, OutOfMemory) and not self.remark:
            self.remark = f"ran out of memory on {case.recipe()}"

    def keep(self, case: Case, seen: Trial, message: str, evidence: dict[str, Any]) -> None:
        facts = {"law": self.law.name, "case": case.recipe(), "work": case.work(), "calls": seen.calls[-3:]}
        self.failures[case] = {"message": message, **facts, **evidence}

    def result(self, status: str, detail: str) -> Check:
        return Check(
            clause=self.law.clause,
            status=status,
            detail=detail,
            cases=self.judged,
            rejected=self.rejections.total(),
            rejection=next((reason for reason, _ in self.rejections.most_common(1)), ""),
            worst_ratio=dict(self.worst_ratio),
        )
