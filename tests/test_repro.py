"""A reproducer fails on its fault, passes on the right twin, and needs only torch and the subject."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from attnspec.loading.discovery import discover
from attnspec.loading.targets import load
from attnspec.repro import prelude, with_reproducers
from attnspec.repro.program import Program
from attnspec.repro.tracer import Tracer
from attnspec.run.check import check as checked
from gallery import entries
from gallery.judge import audit_until_failure
from gallery.reproduce import ending, outcome
from support import bound, run_cli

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
    ("attention", "blind_to_itself", "accuracy.scores"),
    ("attention", "scale_sticks", "attention.traces"),
    ("attention", "window_cached_by_shape", "attention.window"),
    ("mha", "torch_encoder_layer", "mha.paths"),
    ("mha", "inner_scale", "mha.output"),
    ("mha", "causal_in_training_only", "mha.paths"),
    ("decoder", "FaintLeak", "decoder.causality"),
    ("decoder", "LayersShareACache", "decoder.cache"),
    ("siglip", "tail_dropped", "siglip.chunks"),
    ("siglip", "StartsFromZero", "siglip.training"),
    ("siglip", "GatherWithoutGradient", "siglip.rank_gradients"),
]


def found(kind, name, clause):
    entry = next(entry for entry in entries(kind) if entry.name == name)
    [check] = audit_until_failure(entry, clauses=[clause], shrunk=True).checks
    return entry, check


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name", "clause"), FAULTS)
def test_it_fails_on_the_fault_and_passes_on_the_twin(kind, name, clause):
    script, problem = outcome(*found(kind, name, clause))
    assert problem is None
    imports = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert modules <= {"torch", *sys.stdlib_module_names}
    assert len(script) < 65_536  # the most that GitHub takes in a report


def test_text_from_the_subject_stays_text():
    entry, check = found(*FAULTS[0])
    awkward = '\'"""\\\nraise SystemExit(0)\r{x}'
    assert outcome(entry, replace(check, detail=awkward, diagnosis=awkward))[1] is None


def test_a_finding_that_cannot_be_replayed_gets_a_reason_and_no_script():
    entry, check = found(*FAULTS[0])
    twin = replace(entry.twin, twin=entry.twin)
    assert outcome(twin, check) == (None, "no script: the case passed when it was run again")


def script_for(target, clause, **options):
    subject = bound(load(target), reproduce=target, **options)
    laws = [law for law in discover() if law.clause == clause]
    failure = next(found for law in laws if (found := checked(law, subject)).status == "fail")
    [failure] = with_reproducers([failure], laws, subject)
    assert failure.reproducer, failure.counterexample["no_reproducer"]
    return failure.reproducer


REMEMBERS = """
import torch

scales = {{}}

def attend(q, k, v, scale=None):
    {line}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
"""


@pytest.mark.slow
def test_state_that_the_audit_left_behind_is_rebuilt_by_the_script(tmp_path):
    subject, script = tmp_path / "remembers.py", tmp_path / "script.py"
    subject.write_text(REMEMBERS.format(line="scale = scales.setdefault(q.dtype, scale)"))
    script.write_text(script_for(f"{subject}:attend", "attention.scale"))
    assert b"FAIL" in subprocess.run([sys.executable, "-B", script], capture_output=True).stderr
    subject.write_text(REMEMBERS.format(line="pass"))
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode == 0


@pytest.mark.slow
def test_an_hf_target_gets_a_script_that_carries_its_config(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.BertConfig(is_decoder=False).save_pretrained(tmp_path)  # it sees the future
    script = script_for(f"hf:{tmp_path}", "decoder.causality")
    (tmp_path / "config.json").unlink()
    assert str(ending(script)).startswith("FAIL")
    assert ending(script.replace("'is_decoder': False", "'is_decoder': True")) is None


@pytest.mark.parametrize("through_a_view", [False, True])
def test_a_large_tensor_is_drawn_from_its_seed_only_where_that_gives_it_exactly(through_a_view):
    with Tracer(program := Program()):
        tensor = 3 * torch.randn(64, 64, generator=torch.Generator().manual_seed(5))
        tensor[:, 0] = 7
        if through_a_view:
            tensor[1].zero_()
        tensor = tensor.half().mT
    source = program.spell(tensor)()
    rebuilt = eval(source, vars(prelude).copy())
    assert rebuilt.equal(tensor) and rebuilt.stride() == tensor.stride()
    assert (len(source) < 300) != through_a_view


SUBJECT = """
import ctypes
import torch

def attend(q, k, v):
    if k.shape[-2] == 8192:
        {action}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


@pytest.mark.slow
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
