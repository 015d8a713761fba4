"""A reproducer copies, loads and differentiates a module with the same habits as the audit takes."""

import subprocess
import sys
from pathlib import Path

import pytest

import attnspec

SOURCE = """
import sys
sys.path.append({tests!r})
import torch
from torch.utils.checkpoint import checkpoint
from gallery.small_subjects import Decoder, Heads

class Lazy(Heads):
    def linear(self, inputs, outputs):
        return torch.nn.LazyLinear(outputs)

    def mix(self, q, k, v):
        return super().mix(q, k.detach() if {slip} else k, v)

    def step(self, function, *tensors):
        return checkpoint(function, *tensors, use_reentrant=True)

def module():
    made = Lazy()
    made.index, made.attn = torch.nn.Parameter(torch.arange(4), False), torch.ones(2, requires_grad=True) + 1
    return made

def decoder():
    made = Decoder({slip})
    made.out.bias.detach().fill_(torch.nan)
    return made
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "clause"), [("module", "mha.gradients"), ("decoder", "decoder.causality")])
def test_the_script_passes_once_the_slip_is_mended(name, clause, tmp_path):
    file, tests = tmp_path / "habits.py", str(Path(__file__).parent)
    file.write_text(SOURCE.format(tests=tests, slip=True))
    script = attnspec.audit(f"{file}:{name}", effort="quick", jobs=1, reproduce=True)[clause].reproducer
    assert script is not None  # and so it was seen to fail
    file.write_text(SOURCE.format(tests=tests, slip=False))
    assert subprocess.run([sys.executable, "-B", "-"], input=script, text=True).returncode == 0
