"""The command, as a user runs it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from attnspec.cli import app
from attnspec.core.options import Options
from attnspec.run.process import JAX_MEMORY, environment
from support import run_cli

TEXTBOOK = """
import math
print("a script that talks while it is imported")

def attention(q, k, v):
    weights = (q @ k.transpose(-2, -1) / {divisor}).softmax(dim=-1)
    return weights @ v, weights
"""
CHEAPLY = ("--effort", "quick", "--jobs", 1, "--dtype", "float32")


@pytest.fixture
def write(tmp_path):
    def write(text, name="subject.py"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.slow
def test_a_right_function_exits_0_and_the_json_says_what_ran(write, tmp_path):
    file = write(TEXTBOOK.format(divisor="math.sqrt(q.size(-1))"))
    ran = run_cli("audit", f"{file}:attention", "--json", tmp_path / "report.json", "--jobs", 1)
    assert (ran.returncode, ran.stdout.split()[0], ran.stderr) == (0, "CONFORMS", "")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["format_version"], report["verdict"], report["kind"]) == (1, "conforms", "attention")
    assert report["conventions"]["layout"] == "BHLD" and report["versions"]["torch"] and report["hardware"]
    checks = {check["clause"]: check for check in report["checks"]}
    assert checks["attention.weights"]["status"] == "pass" and checks["attention.weights"]["cases"] > 10
    assert checks["attention.causality"]["status"] == "unsupported"


@pytest.mark.slow
def test_a_wrong_scale_exits_1_with_a_case_to_check_by_hand(write, tmp_path):
    file = write(TEXTBOOK.format(divisor="q.size(-1)"))
    ran = run_cli("audit", f"{file}:attention", "--json", tmp_path / "report.json", *CHEAPLY)
    assert ran.returncode == 1 and "attention.output" in ran.stdout
    checks = {
        check["clause"]: check for check in json.loads((tmp_path / "report.json").read_text())["checks"]
    }
    (call,) = checks["attention.output"]["counterexample"]["calls"]
    assert (call["q"]["shape"], call["k"]["shape"]) == ([1, 1, 1, 2], [1, 1, 2, 2])
    assert all(x in (0, 1, 2, 3, 4) for name in "qkv" for row in call[name]["values"][0][0] for x in row)


@pytest.mark.slow
def test_a_required_feature_that_is_missing_fails(write):
    file = write(TEXTBOOK.format(divisor="math.sqrt(q.size(-1))"))
    ran = run_cli("audit", f"{file}:attention", "--require", "causal", *CHEAPLY)
    assert ran.returncode == 1 and "required, but unsupported" in ran.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py:f"], "There is no file missing.py"),
        (["subject.py"], "is not a target"),
        (["subject.py:f", "--dtype", "half"], "Unknown dtype 'half'"),
        (["subject.py:f", "--json", "no/folder/report.json"], "Cannot write"),
        (["subject.py:f", "--efort", "quick"], "--effort"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(write, monkeypatch, arguments, message):
    monkeypatch.chdir(write("").parent)
    ran = CliRunner().invoke(app, ["audit", *arguments])
    assert ran.exit_code == 2 and message in ran.output and "Traceback" not in ran.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("def attention(q, k, v): ...", ["subject.py:atention"], "Did you mean 'attention'?"),
        ("\nimport no_such_module", ["subject.py:f"], "subject.py, line 2"),
        ("class A:\n def __init__(self, width): ...", ["subject.py:A"], "put them in the target"),
        ("f = 3", ["subject.py:f"], "cannot be called"),
        ("def f(q, k, v, table): ...", ["subject.py:f"], "what to pass for table"),
        ("def f(q, k, v): raise ValueError('never')", ["subject.py:f"], "raises ValueError: never"),
        ("def f(q, k, v): ...", ["subject.py:f", "--set", "layuot=BLHD"], "Did you mean 'layout'?"),
    ],
)
def test_what_cannot_be_audited_exits_2_with_the_cause(write, source, arguments, message):
    ran = run_cli("audit", *arguments, "--jobs", 1, cwd=write(source).parent)
    assert ran.returncode == 2
    assert message in ran.stderr and "Traceback" not in ran.stderr


def test_explain_lists_the_clauses_and_prints_one():
    def explain(*clause):
        return CliRunner().invoke(app, ["explain", *clause]).output

    assert "attention.row_sums" in explain()
    assert "Σ_j p_ij = 1" in explain("attention.row_sums")
    assert "Did you mean 'attention.row_sums'" in explain("attention.rowsums")


@pytest.mark.parametrize(
    "own", [{}, {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".2"}]
)
def test_jax_workers_share_the_gpu_unless_the_user_chose_how(monkeypatch, tmp_path, own):
    monkeypatch.setattr("os.environ", own)
    chosen = {name: value for name, value in environment(Options(), tmp_path).items() if name in JAX_MEMORY}
    assert chosen == (own or {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


@pytest.mark.slow
def test_the_parent_process_never_imports_torch():
    script = """
import sys, attnspec, attnspec.cli, attnspec.plugin
report = attnspec.audit("attnspec.impl.attention:attention", effort="quick", jobs=1, dtypes="float32")
assert report.verdict == "conforms" and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
