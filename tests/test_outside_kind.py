"""A package of someone else's adds a kind through its entry points, and gets the whole engine."""

import json

import pytest

from support import run_cli

KIND = """
from importlib import resources

from attnspec.core.kind import Kind

KIND = Kind(
    name="mean",
    chapters=(resources.files("means") / "spec.md",),
    laws=("means.laws",),
    probing="means.probing",
)
"""
SPEC = "## mean.value (MUST, core): The result is the mean\n\nOf all the elements.\n"
PROBING = """
from dataclasses import dataclass

import torch

from attnspec.core.cases import Case
from attnspec.core.subject import Subject
from attnspec.core.trial import subject_code
from attnspec.infer.attempt import refusal, restrict_sizes
from attnspec.infer.signatures import parameters_of

COUNTS = (1, 2, 3, 5, 8, 13)


@dataclass(frozen=True, kw_only=True)
class MeanCase(Case):
    kind = "mean"
    ladders = {"count": COUNTS}

    count: int = 1

    def work(self):
        return self.count

    def numbers(self):
        return torch.rand(self.count, generator=self.generator("numbers")) + 1


class Mean(Subject):
    kind = "mean"

    def exercise(self, case):
        with subject_code({"numbers": case.numbers()}):
            return self.function(case.numbers())


def resembles(thing):
    return list(parameters_of(thing)) == ["numbers"]


def unprobed(thing, options):
    subject = Mean(options)
    subject.function = thing
    return subject


def probed(thing, options):
    subject = unprobed(thing, options)
    restrict_sizes(subject, "count", {count: refusal(subject, MeanCase(count=count)) for count in COUNTS})
    return subject
"""
LAWS = """
import torch

from attnspec import Bounded, assert_within, law
from attnspec.core.cases import space
from means.probing import COUNTS, MeanCase


@law("mean.value", space(MeanCase, {"count": list(COUNTS)}))
def test_it_is_the_mean(mean, case):
    assert_within(mean.exercise(case), Bounded(case.numbers().double().mean(), torch.tensor(1e-5)))
"""
SUBJECTS = """
def right(numbers):
    assert len(numbers) < 10
    return numbers.mean()


def drops_the_tail(numbers):
    return numbers[:4].mean()
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    files = {
        "means/__init__.py": KIND,
        "means/spec.md": SPEC,
        "means/probing.py": PROBING,
        "means/laws.py": LAWS,
        "means-1.dist-info/METADATA": "Name: means\nVersion: 1\n",
        "means-1.dist-info/entry_points.txt": "[attnspec.kinds]\nmean = means:KIND\n",
    }
    for name, text in files.items():
        (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "mine.py").write_text(SUBJECTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return lambda *arguments: run_cli(*arguments, cwd=tmp_path)


@pytest.mark.slow
def test_a_kind_from_outside_is_found_probed_judged_and_explained(installed, tmp_path):
    assert "Of all the elements." in installed("explain", "mean.value").stdout
    ran = installed("audit", "mine.py:right", "--jobs", 2)
    assert ran.returncode == 0 and "as mean" in ran.stdout and "only 1, 2, 3, 5, 8" in ran.stdout, ran
    ran = installed("audit", "mine.py:drops_the_tail", "--jobs", 1, "--json", "report.json")
    [finding] = [
        c for c in json.loads((tmp_path / "report.json").read_text())["checks"] if c["status"] == "fail"
    ]
    assert ran.returncode == 1 and finding["counterexample"]["case"]["count"] == 5
    assert "count > 4" in finding["diagnosis"]
