"""Outputs destroy nothing of the user's, and no earlier result outlives a run that fails."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from attnspec.cli import app
from attnspec.core.errors import AuditError
from attnspec.report.files import Outputs
from attnspec.report.model import Check, Report

SAMPLE = Path(__file__).parent / "vectors" / "sample"
FOUND = Check(clause="attention.output", status="fail", reproducer="print('script')\n")
REPORT = Report(kind="attention", target="f", seed=0, effort="quick", strict=False, checks=[FOUND])
OUTPUTS = Outputs(Path("r.json"), Path("r.html"), Path("scripts"))
OPTIONS = ["--json", "r.json", "--html=r.html", "--repro", "scripts"]
THEIRS = {
    "mine.py": b"def attention(q, k, v): ...",
    "lesson.ipynb": b'{"cells": [], "nbformat": 4}',
    "pyproject.toml": b"[project]",
    "config.json": b'{"format_version": 1, "target": "cpu"}',
    "index.html": b'<!doctype html>\n<html lang="en">\n<head>\n<title>conforms: mine</title>',
    "weights.pt": b"\x80\xff",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_bytes(THEIRS["mine.py"])


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def files():
    return {str(path) for path in Path().rglob("*") if path.is_file()} - {"mine.py", "pyproject.toml"}


@pytest.mark.parametrize("name", THEIRS)
def test_a_file_of_the_users_is_refused_by_any_route(name):
    Path(name).write_bytes(THEIRS[name])
    Path("soft").symlink_to(name)
    Path("hard").hardlink_to(name)
    for command in (["audit", "mine.py:attention"], ["vectors", "check", SAMPLE, "."]):
        for option, path in [("--json", name), ("--html", name), ("--json", "soft"), ("--html", "hard")]:
            ran = run(*command, option, path)
            assert ran.exit_code == 2 and "not an earlier report" in ran.output
            assert Path(path).read_bytes() == THEIRS[name]


def test_a_file_that_appears_during_the_audit_is_kept():
    outputs = OUTPUTS.prepared()
    Path("r.json").write_text("mine")
    with pytest.raises(AuditError, match="not an earlier report"):
        outputs.write(REPORT)
    assert Path("r.json").read_text() == "mine"


def test_an_earlier_report_or_an_empty_file_is_replaced_even_through_a_link():
    first_format = json.loads(REPORT.to_json())
    del first_format["name"]
    Path("kept.json").write_text(json.dumps(first_format))
    Path("r.json").symlink_to("kept.json")
    Path("r.html").touch()
    for target in ("second", "third"):
        OUTPUTS.prepared().write(replace(REPORT, target=target))
        assert json.loads(Path("kept.json").read_text())["target"] == target
        assert f"violates: {target}" in Path("r.html").read_text()
    assert files() == {"kept.json", "r.json", "r.html", "scripts/repro_attention_output.py"}


def test_a_device_is_written_to_and_a_log_behind_it_is_added_to(capfd):
    os.write(1, b"earlier\n")
    Outputs(Path("/dev/stdout"), Path(os.devnull), None).prepared().write(REPORT)
    assert capfd.readouterr().out == "earlier\n" + REPORT.to_json()


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ("", ["audit", "mine.py:attention", "--efort", "quick"]),
        ("", ["audit", "mine.py:attention", "--seed", "x"]),
        ("", ["audit", "mine.py:attention", "--strict=1"]),
        ("", ["audit", "mine.py:attention", "--set", "layout"]),
        ("", ["audti", "mine.py:attention"]),
        ("", ["audit", "missing.py:attention"]),
        ("[tool.attnspec", ["audit"]),
        ("[tool.attnspec]\ntargets = ['missing.py:f', 'missing.py:g']", ["audit"]),
    ],
)
def test_no_earlier_result_survives_a_run_that_exits_2(config, arguments):
    Path("pyproject.toml").write_text(config)
    for outputs in (OUTPUTS, OUTPUTS.named("flash")):
        outputs.prepared().write(REPORT)
    assert len(files()) == 6
    copies = {
        shutil.copy("r.json", "r.old.json"),
        shutil.copy("r.flash.html", "r.good.html"),
        shutil.copy("scripts/repro_attention_output.py", "scripts/repro_kept.py"),
    }
    assert run(*arguments, *OPTIONS).exit_code == 2
    assert files() == copies


def test_nor_one_of_vectors_check_but_asking_for_help_removes_nothing():
    Outputs(Path("r.json"), None, None).write(REPORT)
    assert run("audit", "--json", "r.json", "--help").exit_code == 0 and files() == {"r.json"}
    assert run("vectors", "check", "missing", "results", "--json", "r.json").exit_code == 2 and not files()


def test_an_edited_reproducer_is_the_users():
    script = Path(OUTPUTS.prepared().write(REPORT)["attention.output"])
    edited = script.read_text().replace("script", "mine")
    script.write_text(edited)
    for _ in range(2):
        assert OUTPUTS.prepared().write(REPORT) == {"attention.output": "scripts/repro_attention_output_2.py"}
    OUTPUTS.withdraw()
    assert files() == {str(script)} and script.read_text() == edited


@pytest.mark.parametrize("name", ["README.md", "manifest.schema.json"])
def test_an_export_keeps_a_file_that_took_the_place_of_its_own(name):
    path = shutil.copytree(SAMPLE, Path("vectors")) / name
    path.write_text("mine")
    ran = run("vectors", "export", "vectors")
    assert ran.exit_code == 2 and f"{name} is not part of" in ran.output and path.read_text() == "mine"
