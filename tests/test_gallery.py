"""The auditor passes every right entry of the gallery and catches every faulty one."""

import inspect
import tomllib

import pytest

from attnspec.loading.targets import load
from gallery import KINDS, ROOT, entries
from gallery.judge import audit_until_failure, worst_finding

ENTRIES = [entry for kind in KINDS for entry in entries(kind)]
RIGHT = [entry for entry in ENTRIES if not entry.fault]
FAULTY = [entry for entry in ENTRIES if entry.fault]
CAUGHT_BY = {
    kind: tomllib.loads((ROOT / f"tests/gallery/{kind}/caught_by.toml").read_text()) for kind in KINDS
}


def name_of(entry):
    return f"{entry.kind}-{entry.name}"


def findings(report):
    return [f"{c.clause} {c.status}: {c.detail}" for c in report.checks if c.status in ("fail", "hazard")]


@pytest.mark.slow
@pytest.mark.parametrize("entry", RIGHT, ids=name_of)
def test_a_right_entry_conforms(entry):
    report = audit_until_failure(entry)
    assert report.verdict == "conforms", findings(report) or report.undecided
    # A hazard that the twin shows too would be caught for nothing.
    if any(faulty.twin is entry and faulty.expect == "hazard" for faulty in FAULTY):
        assert not findings(report)


@pytest.mark.parametrize("entry", FAULTY, ids=name_of)
def test_a_faulty_entry_is_caught(entry):
    clauses = [clause for clause, names in CAUGHT_BY[entry.kind].items() if entry.name in names.split()]
    report = audit_until_failure(entry, clauses=clauses)
    assert worst_finding(report) == entry.expect, (entry.cause, findings(report))


@pytest.mark.slow
@pytest.mark.parametrize("entry", [entry for entry in FAULTY if entry.expect == "hazard"], ids=name_of)
def test_a_hazard_breaks_no_clause_that_must_hold(entry):
    report = audit_until_failure(entry)
    assert report.verdict == "conforms", findings(report)


def test_every_target_loads_its_subject(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert [entry.name for entry in ENTRIES if load(entry.target) is not entry.subject] == []


def test_every_fault_has_a_cause_and_a_right_twin():
    for entry in FAULTY:
        assert entry.cause and entry.twin in RIGHT, entry.name
        if entry.kind == "attention":
            assert inspect.signature(entry.subject) == inspect.signature(entry.twin.subject), entry.name
