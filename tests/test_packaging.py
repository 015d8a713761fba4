"""A wheel holds the whole product, and works beside a user's files that are named like its parts."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
FOLDERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]

IMPL = """
import pathlib, sys
import spec

def attention(q, k, v):
    if not (note := pathlib.Path(__file__).with_name("loaded.txt")).exists():
        ours = [module for name, module in list(sys.modules.items()) if name.startswith("attnspec")]
        note.write_text("\\n".join(module.__file__ for module in ours))
    return spec.weights(q, k) @ v
"""
SPEC = "def weights(q, k):\n    return (q @ k.mT).softmax(-1)"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because a build leaves files behind and takes up those of earlier builds."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    """The folder that the wheel is installed into."""
    wheels, folder = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    pip("wheel", "--no-build-isolation", "--wheel-dir", wheels, source)
    pip("install", "--no-compile", "--target", folder, *wheels.iterdir())
    return folder


@pytest.fixture
def run_installed(site, tmp_path):
    """Runs a command among the user's files, and checks that the wheel's copy called the subject."""
    (tmp_path / "impl.py").write_text(IMPL)
    (tmp_path / "spec.py").write_text(SPEC)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        ran = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
        note = tmp_path / "loaded.txt"
        assert note.exists(), ran.stdout + ran.stderr
        loaded = [Path(line) for line in note.read_text().splitlines()]
        assert loaded and all(path.is_relative_to(site) for path in loaded)
        return ran

    return run


def test_the_wheel_holds_every_file_of_the_packaged_folders(source, site):
    wanted = {
        Path(*package.split(".")[1:], file)
        for package, folder in FOLDERS.items()
        for file in files_in(source / folder)
    }
    assert {file for file in files_in(site / "attnspec") if file.suffix != ".pyc"} == wanted


def test_the_wheel_claims_one_name_and_registers_the_plugin(site):
    (wheel,) = metadata.distributions(path=[str(site)])
    assert wheel.read_text("top_level.txt").split() == ["attnspec"]
    assert [point.value for point in wheel.entry_points.select(group="pytest11")] == ["attnspec.plugin"]


def test_the_installed_command_audits(site, run_installed, tmp_path):
    options = ["--effort=quick", "--dtype=float32", "--jobs=1", "--html=report.html", "--repro=scripts"]
    ran = run_installed(site / "bin" / "attnspec", "audit", "impl.py:attention", *options)
    assert ran.returncode == 1 and "attention.output" in ran.stdout, ran.stdout + ran.stderr
    assert "attention.output" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert list((tmp_path / "scripts").glob("*.py"))


def test_the_installed_plugin_runs_the_laws(run_installed):
    options = ["--attnspec=impl.py:attention", "--attnspec-effort=quick", "-k", "attention.key_order"]
    ran = run_installed(sys.executable, "-m", "pytest", *options)
    assert ran.returncode == 0 and "1 passed" in ran.stdout, ran.stdout + ran.stderr
