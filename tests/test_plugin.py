"""The plugin in a user's own folder."""

from xml.etree import ElementTree

import pytest

from attnspec.config import Entry
from attnspec.core.errors import AuditError
from attnspec.run.bind import bind
from attnspec.suites import Candidate


def test_the_laws_run_on_the_target_and_fail_on_its_fault(pytester):
    pytester.makepyfile(mine="def attention(q, k, v):\n    return (q @ k.mT).softmax(-1) @ v")
    ran = pytester.runpytest_subprocess(
        "--attnspec", "mine.py:attention", "-k", "attention.output or key_order"
    )
    ran.assert_outcomes(passed=1, failed=1)
    ran.stdout.fnmatch_lines(["*attention.output*weighted mean*", "*keys=2*"])


def test_a_bad_target_is_a_usage_error(pytester):
    ran = pytester.runpytest_subprocess("--attnspec", "missing.py:f")
    ran.stderr.fnmatch_lines(["*There is no file missing.py*"])


def test_an_unrelated_run_does_not_import_torch(pytester):
    pytester.makepyfile("import sys\ndef test_it():\n    assert 'torch' not in sys.modules")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


SUITE = """
import pathlib
import attnspec

def unscaled(q, k, v):
    pathlib.Path(__file__).with_name("called").touch()
    return (q @ k.mT).softmax(-1) @ v

test_mine = attnspec.suite(unscaled, effort="quick", dtypes="float32", {options})
"""


def test_a_suite_is_collected_without_a_call(pytester):
    pytester.makepyfile(test_mine=SUITE.format(options=""), test_typo=SUITE.format(options="sede=1"))
    ran = pytester.runpytest_subprocess("--collect-only", "-q")
    names = [line for line in ran.outlines if line.startswith("test_mine.py::")]
    assert "test_mine.py::test_mine[attention.output]" in names and len(set(names)) == len(names) > 10
    assert not (pytester.path / "called").exists()
    assert "Did you mean 'seed'?" in ran.stdout.str() and "Traceback" not in ran.stdout.str()


def test_a_suite_works_with_xdist_junit_and_last_failed(pytester):
    expected = {"attention.traces": "no scale", "attention.key_order": "stale"}
    pytester.makepyfile(test_mine=SUITE.format(options=f"expected_failures={expected}"))
    clauses = ("output", "traces", "key_order", "row_sums", "causality")
    selection = " or ".join(f"attention.{clause}]" for clause in clauses)
    ran = pytester.runpytest_subprocess("-n", "2", "--junitxml", "out.xml", "-k", selection)
    ran.assert_outcomes(failed=1, xfailed=1, xpassed=1, passed=1, skipped=1)
    (failed,) = ElementTree.parse(pytester.path / "out.xml").findall(".//testcase[failure]")
    assert failed.get("name") == "test_mine[attention.output]" and "keys=2" in failed[0].text
    again = pytester.runpytest_subprocess("--lf", "--collect-only", "-q")
    assert [line for line in again.outlines if "::" in line] == ["test_mine.py::test_mine[attention.output]"]


def test_a_subject_is_probed_once_even_if_that_fails(monkeypatch, tmp_path):
    probes = []
    monkeypatch.setattr("attnspec.run.bind.bind", lambda *given: probes.append(given) or bind(*given))
    candidate = Candidate(Entry(lambda q, k, v: 1 / 0, "broken", tmp_path))
    for law in candidate.laws[:2]:
        with pytest.raises(AuditError, match="ZeroDivisionError"):
            candidate.check([law])
    assert len(probes) == 1
