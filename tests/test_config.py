"""`[tool.attnspec]`, through the command."""

import json
import re
from pathlib import Path

import pytest

from attnspec.config import find_config
from attnspec.core.errors import AuditError
from attnspec.core.options import options_from
from attnspec.loading.discovery import discover
from attnspec.report.files import write_reproducers
from attnspec.report.model import Check, Report
from attnspec.report.text import coverage
from support import run_here

ROOT = Path(__file__).parents[1]
GUIDE = (ROOT / "docs/properties.md").read_text()
SUBJECTS = """
def attention(q, k, v):
    return ((q.double() @ k.double().mT * q.size(-1) ** -0.5).softmax(-1) @ v.double()).to(v.dtype)

def shifted(q, k, v):
    return attention(q, k, v) + 1
"""
QUICK = ("--effort", "quick", "--jobs", "1", "--dtype", "float32")


def block(language, page=GUIDE):
    return re.search(rf"^```{language}\n(.*?)^```", page, re.M | re.S)[1]


def audit(*arguments):
    return run_here("audit", *arguments)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The guide's project, seen from a folder below its pyproject.toml."""
    (tmp_path / "laws").mkdir()
    (tmp_path / "laws/test_negation.py").write_text(block("python"))
    (tmp_path / "mine.py").write_text(SUBJECTS)
    (tmp_path / "pyproject.toml").write_text(block("toml"))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    return tmp_path


@pytest.mark.slow
def test_a_bare_audit_runs_every_target_with_the_guides_property(project):
    (project / "pyproject.toml").write_text("""
[tool.attnspec]
properties = ["laws"]
targets = [
    "missing.py:f",
    { target = "mine:attention", name = "known", require = ["causal"], expected_failures = {} },
    { target = "mine.py:attention", expected_failures = { "ours.negation" = "sign bug" } },
]
""")
    ran = audit(*QUICK, "--json", "out.json", "--html", "out.html", "--repro", "scripts")
    assert ran.returncode == 1 and "missing_f: There is no file missing.py" in ran.stderr
    assert ran.stdout.split()[-7:] == [
        *("missing_f", "not", "audited", "known", "violates", "mine_attention", "conforms")
    ]
    assert "Expected to fail, but did not" in ran.stdout and "now pass (was: sign bug)" in ran.stdout
    checks = {c["clause"]: c for c in json.loads(Path("out.mine_attention.json").read_text())["checks"]}
    assert checks["ours.negation"]["status"] == "pass" and checks["ours.negation"]["cases"] > 0
    assert "reproducer" not in checks["ours.negation"]
    assert "VIOLATES" in Path("out.known.html").read_text() and Path("scripts/known").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(("target", "outcome"), [("attention", "passed"), ("shifted", "failed")])
def test_the_guides_property_runs_under_pytest(pytester, target, outcome):
    pytester.makepyprojecttoml(block("toml").replace(":attention", f":{target}") + 'effort = "quick"')
    pytester.makepyfile(mine=SUBJECTS, test_mine="import attnspec\ntest_all = attnspec.suite()")
    (pytester.mkdir("laws") / "test_negation.py").write_text(block("python"))
    # Once from its own file, and once in the suite.
    pytester.runpytest_subprocess("-k", "ours.negation").assert_outcomes(**{outcome: 2})


def test_a_broken_property_file_exits_2_with_its_line(project):
    (project / "laws/test_broken.py").write_text("import attnspec\n\nno_such_name\n")
    ran = audit(*QUICK)
    assert ran.returncode == 2 and "test_broken.py, line 3" in ran.stderr and "NameError" in ran.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef f(:", r"mine.py, line 2.*SyntaxError"),
        ("import sys\nsys.exit(0)", r"mine.py, line 2.*SystemExit"),
        ("import attnspec\n@attnspec.law('a.b', [1])\ndef f(subject, case): ...", r"line 2: write @law"),
        ("", "No file in"),
    ],
)
def test_a_folder_without_usable_laws_is_refused(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(AuditError, match=message):
        discover([tmp_path])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('efort = "quick"', "Did you mean 'effort'?"),
        ('effort = "qick"', "Did you mean 'quick'?"),
        ('targets = [{ target = "a.py:f", dtype = [] }]', "Did you mean 'dtypes'?"),
        ('targets = "a.py:f"', "must be a list of strings or tables"),
        ('targets = [{ name = "a" }]', "needs a line such as"),
        ('targets = ["a.py:f", "a.py:f"]', "2 targets are called 'a_f'"),
        ('targets = [{ target = "a.py:f", name = "../a" }]', "may have only letters"),
        ("seed = true", "must be an integer, not True"),
        ("jobs = 0", "between 1 and 256"),
        ('properties = ["nowhere"]', "There is no folder"),
        ('expected_failures = { attention.output = "why" }', "quoted clauses"),
        ('expected_failures = { "attention.output" = "" }', "needs a reason"),
        ('targets = ["mine.py:f"]\nexpected_failures = { "attention.outpt" = "x" }', "'attention.output'?"),
        ("effort = quick", "line 2"),
        ("", "Name a target"),
    ],
)
def test_a_bad_file_exits_2_with_the_cause(project, lines, message):
    (project / "pyproject.toml").write_text(f"[tool.attnspec]\n{lines}\n")
    ran = audit()
    assert ran.returncode == 2 and message in ran.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["--bogus"],
        ["--seed", "x"],
        ["--json"],
        ["a.py:f", "b.py:f"],
        ["mine_atention"],
        ["--html", "no/folder/page.html"],
        ["--repro", "../mine.py"],
        ["--json", "same", "--html", "same"],
    ],
)
def test_bad_usage_exits_2(project, arguments):
    ran = audit(*arguments)
    assert ran.returncode == 2 and ran.stderr and not ran.stdout


def test_the_manuals_file_is_read_as_windows_saves_it(tmp_path, monkeypatch):
    text = block("toml", (ROOT / "docs/pytest.md").read_text())
    (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "tests/laws").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "tests")
    config = find_config(Path.cwd())
    (flash,) = config.entries("../kernels/flash.py:attention")
    assert config.entries("flash") == [flash] and len(config.entries()) == 2
    options = options_from(**flash.but({"settings": {"layout": "BHLD"}}).options)
    assert options.settings == {"layout": "BHLD", "width_multiple": "8", "without": "cross,gqa"}
    assert (options.effort, options.properties) == ("quick", (str(tmp_path / "tests/laws"),))


def report_of(*checks):
    return Report(kind="attention", target="f", seed=0, effort="quick", strict=False, checks=list(checks))


def test_an_expected_failure_excuses_its_own_clause_alone():
    known = Check(clause="attention.output", status="fail", expected_failure="why")
    assert report_of(known).verdict == "conforms"
    both = report_of(known, Check(clause="attention.weights", status="fail", same_cause_as=known.clause))
    assert both.verdict == "violates"
    assert coverage(both)["Failed as expected"] == {"attention.output": "why"}
    assert list(coverage(both)["Failed, and not expected to"]) == ["attention.weights"]


def test_reproducers_leave_other_files_alone(tmp_path):
    (tmp_path / "notes.py").write_text("mine")
    report = report_of(
        Check(clause="attention.output", status="fail", reproducer="script"),
        Check(clause="attention.weights", status="fail"),
    )
    assert "no reproducer" in write_reproducers(report, tmp_path)["attention.weights"]
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files.pop("repro_attention_output.py").startswith("script\n# ") and files == {"notes.py": "mine"}
