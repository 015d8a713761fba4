"""A package of someone else's adds a framework through its entry points."""

import importlib
import subprocess
import sys

import pytest

from attnspec.core.bridges import bridges
from attnspec.core.errors import EngineError, owning_our_errors
from attnspec.core.reasons import Source
from support import bound, run_cli

FRAMEWORK = """
import numpy as np

class Box:
    def __init__(self, numbers):
        self.numbers = numbers

def attend(q, k, v, power=0.5):
    scores = q.numbers @ k.numbers.swapaxes(-1, -2) / q.numbers.shape[-1] ** power
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return Box(weights / weights.sum(-1, keepdims=True) @ v.numbers)

def pack(x):
    return Box(x.reshape(x.shape))
"""
BRIDGE = """
from __future__ import annotations

import boxes
import torch

def to_array(x):
    if x.dtype == torch.float16:
        {on_float16}
    return boxes.pack(x.detach().double().numpy())

def is_array(x):
    return isinstance(x, boxes.Box)

def bridged(function, tell):
    def call(*args):
        tell("Tensors were boxed.")
        return torch.from_numpy(function(*map(to_array, args)).numbers).to(args[0].dtype)

    return call
"""
SUBJECT = "import boxes\n\ndef attention(q, k, v):\n    return boxes.attend(q, k, v, {power})\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(on_float16="pass", power=0.5):
        files = {
            "boxes.py": FRAMEWORK,
            "boxes_bridge.py": BRIDGE.format(on_float16=on_float16),
            "boxed.py": SUBJECT.format(power=power),
            "boxes-1.dist-info/METADATA": "Name: boxes\nVersion: 1\n",
            "boxes-1.dist-info/entry_points.txt": "[attnspec.frameworks]\nboxes = boxes_bridge\n",
        }
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        bridges.cache_clear()
        return importlib.import_module("boxed").attention

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield install
    bridges.cache_clear()
    for name in ("boxes", "boxes_bridge", "boxed"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("on_float16", "source"),
    [("raise TypeError('no float16')", Source.REFUSAL), ("boxes.pack(None)", Source.GAP)],
)
def test_it_is_detected_and_what_its_bridge_cannot_carry_is_no_fault(install, on_float16, source):
    subject = bound(install(on_float16), dtypes=("float32", "float16"))
    assert subject.conventions["framework"] == "boxes" and "Tensors were boxed." in subject.notes
    assert subject.limit_on("float16").because.source is source


@pytest.mark.parametrize("dtypes", [("float32", "float16"), ("float16",)])
@pytest.mark.parametrize("slip", ["undefined", "x.view(10**6)"])
def test_an_error_in_the_bridge_is_not_charged_to_the_subject(install, slip, dtypes):
    with pytest.raises(EngineError, match=r"boxes_bridge\.py"), owning_our_errors():
        bound(install(slip), dtypes=dtypes)


@pytest.mark.slow
def test_it_can_be_named_and_its_scripts_carry_its_bridge(install, tmp_path):
    install(power=1)
    options = ["--set=framework=boxes", "--effort=quick", "--dtype=float32", "--jobs=1", "--repro=out"]
    ran = run_cli("audit", "boxed.py:attention", *options, cwd=tmp_path)
    assert ran.returncode == 1 and "not by its square root" in ran.stdout, ran
    script = next(path for path in (tmp_path / "out").glob("*.py") if "square root" in path.read_text())
    assert "Tensors were boxed." in script.read_text()
    install(power=0.5)
    assert subprocess.run([sys.executable, script]).returncode == 0
