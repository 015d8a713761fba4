"""`python -O` removes the statement by which laws fail and subjects refuse."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
MINE = """
def attention(q, k, v):
    assert q.size(-1) != 24, "too wide"
    return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v + (q.size(-1) == 24)
"""
LAW = """
from attnspec import law
from attnspec.attention import attention_cases

@law("ours.never", attention_cases())
def never(attend, case):
    assert False, "it can fail"
"""


def optimised(*arguments):
    return subprocess.run([sys.executable, "-B", *arguments], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    (tmp_path / "laws").mkdir()
    (tmp_path / "laws/mine_never.py").write_text(LAW)
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "pyproject.toml").write_text("[tool.attnspec]\nproperties = ['laws']")


def test_workers_keep_the_asserts_of_laws_and_of_the_subject(tmp_path):
    options = ["--effort=quick", "--jobs=1", "--dtype=float32", "--json=r.json"]
    assert optimised("-m", "attnspec", "audit", "mine.py:attention", *options).returncode == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert [check["clause"] for check in report["checks"] if check["status"] == "fail"] == ["ours.never"]
    assert "16" in report["limits"]["width"] and "24" not in report["limits"]["width"].split(", ")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import attnspec, mine; attnspec.audit(mine.attention)"],
        ["-m", "pytest", "--attnspec=mine.py:attention"],
        ["-m", "pytest", "laws/mine_never.py"],
    ],
)
def test_a_process_without_asserts_gives_no_verdict(arguments):
    ran = optimised(*arguments)
    assert ran.returncode and "remove assert statements" in ran.stdout + ran.stderr
