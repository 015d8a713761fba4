"""A reproducer fails on its fault, passes on the right twin, and needs only torch and the subject."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest

from gallery import entries
from gallery.judge import audit_until_failure
from gallery.reproduce import outcome
from support import run_cli

FAULTS = [
    ("attention", "keys_detached", "attention.gradients"),
    ("attention", "boundary_key_shared", "attention.gradients"),
    ("attention", "k_offset_ignored", "attention.strides"),
    ("attention", "q_scaled_in_place", "attention.inputs_unchanged"),
    ("attention", "keys_cached_by_address", "attention.stateless"),
    ("attention", "dropout_not_rescaled", "attention.dropout"),
    ("attention", "dropout_frozen", "attention.dropout_independence"),
    ("attention", "empty_row_is_nan", "attention.empty_rows"),
    ("attention", "raises_past_a_tile", "attention.totality"),
    ("mha", "inner_scale", "mha.output"),
    ("mha", "causal_in_training_only", "mha.paths"),
    ("decoder", "FaintLeak", "decoder.causality"),
    ("decoder", "LayersShareACache", "decoder.cache"),
    ("siglip", "tail_dropped", "siglip.chunks"),
    ("siglip", "GatherWithoutGradient", "siglip.rank_gradients"),
]


def found(kind, name, clause):
    entry = next(entry for entry in entries(kind) if entry.name == name)
    [check] = audit_until_failure(entry, clauses=[clause]).checks
    return entry, check


@pytest.mark.parametrize(("kind", "name", "clause"), FAULTS)
def test_it_fails_on_the_fault_and_passes_on_the_twin(kind, name, clause):
    script, problem = outcome(*found(kind, name, clause))
    assert problem is None
    imports = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert modules <= {"torch", *sys.stdlib_module_names}


def test_text_from_the_subject_stays_text():
    entry, check = found(*FAULTS[0])
    awkward = '\'"""\\\nraise SystemExit(0)\r{x}'
    assert outcome(entry, replace(check, detail=awkward, diagnosis=awkward))[1] is None


def test_a_finding_that_cannot_be_replayed_gets_a_reason_and_no_script():
    entry, check = found(*FAULTS[0])
    twin = replace(entry.twin, twin=entry.twin)
    assert outcome(twin, check) == (None, "no script: the case passed when it was run again")


SUBJECT = """
import ctypes
import torch

def attend(q, k, v):
    if k.shape[-2] == 8192:
        {action}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


def test_the_command_writes_a_script_for_a_crash_that_passes_once_it_is_fixed(tmp_path):
    subject = tmp_path / 'it\'s "mine"' / "my attention.py"
    subject.parent.mkdir()
    subject.write_text(SUBJECT.format(action="ctypes.string_at(0)"))
    ran = run_cli(
        "audit", f"{subject}:attend", "--dtype", "float32", "--jobs", 1, "--repro", tmp_path / "out"
    )
    assert ran.returncode == 1, ran.stderr
    [script] = (tmp_path / "out").glob("*.py")
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode != 0
    subject.write_text(SUBJECT.format(action="pass"))
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode == 0
