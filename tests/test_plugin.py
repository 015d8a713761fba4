"""The plugin in a user's own folder."""

import re
from xml.etree import ElementTree

import pytest

from attnspec.config import Entry
from attnspec.core.errors import AuditError
from attnspec.core.laws import DEEP_PARTS
from attnspec.run.bind import bind
from attnspec.suites import Candidate

UNSCALED = "def attention(q, k, v):\n    return (q @ k.mT).softmax(-1) @ v"


def collected(pytester, *arguments):
    ran = pytester.runpytest_subprocess("--collect-only", "-q", *arguments)
    return [line for line in ran.outlines if "::" in line]


@pytest.mark.slow
def test_the_laws_run_on_the_target_and_fail_on_its_fault(pytester):
    pytester.makepyfile(mine=UNSCALED)
    ran = pytester.runpytest_subprocess(
        "--attnspec", "mine.py:attention", "-k", "attention.output or key_order"
    )
    ran.assert_outcomes(passed=1, failed=1)
    ran.stdout.fnmatch_lines(["*attention.output*weighted mean*", "*keys=2*"])


@pytest.mark.slow
def test_a_bad_target_is_a_usage_error(pytester):
    ran = pytester.runpytest_subprocess("--attnspec", "missing.py:f")
    ran.stderr.fnmatch_lines(["*There is no file missing.py*"])


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_suite_is_collected_without_a_call(pytester):
    pytester.makepyfile(test_mine=SUITE.format(options=""), test_typo=SUITE.format(options="sede=1"))
    ran = pytester.runpytest_subprocess("--collect-only", "-q")
    names = [line for line in ran.outlines if line.startswith("test_mine.py::")]
    assert "test_mine.py::test_mine[attention.output]" in names and len(set(names)) == len(names) > 10
    assert not (pytester.path / "called").exists()
    assert "Did you mean 'seed'?" in ran.stdout.str() and "Traceback" not in ran.stdout.str()


@pytest.mark.slow
def test_a_suite_works_with_xdist_junit_and_last_failed(pytester):
    expected = {"attention.traces": "no scale", "attention.key_order": "stale"}
    pytester.makepyfile(test_mine=SUITE.format(options=f"expected_failures={expected}"))
    clauses = ("output", "traces", "key_order", "row_sums", "causality")
    selection = " or ".join(f"attention.{clause}]" for clause in clauses)
    ran = pytester.runpytest_subprocess("-n", "2", "--junitxml", "out.xml", "-k", selection)
    ran.assert_outcomes(failed=1, xfailed=1, xpassed=1, passed=1, skipped=1)
    (failed,) = ElementTree.parse(pytester.path / "out.xml").findall(".//testcase[failure]")
    assert failed.get("name") == "test_mine[attention.output]" and "keys=2" in failed[0].text
    assert collected(pytester, "--lf") == ["test_mine.py::test_mine[attention.output]"]


@pytest.mark.slow
def test_a_subject_is_probed_once_even_if_that_fails(monkeypatch, tmp_path):
    probes = []
    monkeypatch.setattr("attnspec.run.bind.bind", lambda *given: probes.append(given) or bind(*given))
    candidate = Candidate(Entry(lambda q, k, v: 1 / 0, "broken", tmp_path))
    for law in candidate.laws[:2]:
        with pytest.raises(AuditError, match="ZeroDivisionError"):
            candidate.check([law], part=0)
    assert len(probes) == 1


@pytest.mark.slow
def test_a_deep_suite_has_a_test_for_each_part(pytester):
    pytester.makepyfile(test_mine=SUITE.format(options=""))
    names = collected(pytester, "--attnspec-effort=deep", "-k", "attention.output")
    parts = ["", *(f"-part{part}" for part in range(1, DEEP_PARTS))]
    assert names == [f"test_mine.py::test_mine[attention.output{part}]" for part in parts]


@pytest.mark.slow
def test_a_law_that_only_a_deep_run_affords_is_one_test(pytester):
    pytester.makepyfile(mine=UNSCALED)
    names = collected(pytester, "--attnspec=mine.py:attention", "--attnspec-effort=deep")
    assert sum("test_a_whole_context_attends_to_itself" in name for name in names) == 1
    assert len(set(names)) == len(names)


@pytest.mark.slow
def test_a_part_of_an_expected_failure_may_pass_under_strict_xfail(pytester):
    expected = {"attention.output": "no scale", "attention.key_order": "stale"}
    pytester.makepyfile(test_mine=SUITE.format(options=f"expected_failures={expected}"))
    selection = "part3 and (attention.output or attention.key_order or attention.causality)"
    ran = pytester.runpytest_subprocess("-o", "strict_xfail=true", "--attnspec-effort=deep", "-k", selection)
    ran.assert_outcomes(xfailed=1, xpassed=1, skipped=1)
    whole = pytester.runpytest_subprocess("-o", "strict_xfail=true", "-k", "attention.key_order")
    whole.assert_outcomes(failed=1)
    whole.stdout.fnmatch_lines(["*XPASS(strict)* stale"])


@pytest.mark.slow
def test_a_deep_run_spreads_over_remote_workers(pytester, tmp_path_factory):
    homes = [tmp_path_factory.mktemp("machine") for _ in range(2)]
    for folder in (pytester.path, *homes):
        (folder / "mine.py").write_text(UNSCALED)
    options = ["--attnspec=mine.py:attention", "--attnspec-effort=deep"]
    selection = "(attention.key_order and not part9) or (attention.output and part9)"
    workers = [f"--tx=popen//chdir={home}" for home in homes]
    ran = pytester.runpytest_subprocess(*options, "-k", selection, "-v", "--dist=load", *workers)
    ran.assert_outcomes(passed=DEEP_PARTS - 1, failed=1)
    assert set(re.findall(r"\[(gw\d)\].* PASSED", ran.stdout.str())) == {"gw0", "gw1"}
    ran.stdout.fnmatch_lines(["*attention.output*weighted mean*", "*keys=2*"])
    (failed,) = collected(pytester, *options, "--lf")
    assert "[attention.output-" in failed and failed.endswith("-part9]")


@pytest.mark.slow
def test_a_law_of_a_core_clause_that_has_nothing_to_judge_is_skipped(pytester):
    pytester.makepyfile(
        test_mine="""
        from attnspec import assume, law
        from attnspec.attention import attention_cases

        @law("attention.output", attention_cases())
        def test_huge(attend, case):
            assume(case.keys > 10**6)
            attend.assert_agrees(case)
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(skipped=1)
