"""A reproducer fails on its fault, passes on the right twin, and needs only torch and the subject."""

import ast
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from test_outside_kind import installed  # noqa: F401

from attnspec import law
from attnspec.attention import attention_cases
from attnspec.core.errors import Violation
from attnspec.core.laws import laws_of
from attnspec.loading.targets import load
from attnspec.repro import build, prelude, with_reproducers
from attnspec.repro.program import Program
from attnspec.repro.tracer import Tracer
from attnspec.run.check import check as checked
from gallery import entries
from gallery.judge import audit_until_failure
from gallery.reproduce import ending, mended, outcome, script_for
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
    ("mha", "causal_in_training_only", "mha.paths"),
    ("decoder", "FaintLeak", "decoder.causality"),
    ("decoder", "BackwardBreaks", "contract.offers"),
    ("decoder", "BreaksOnOneLength", "contract.offers"),
    ("decoder", "LayersShareACache", "decoder.cache"),
    ("siglip", "tail_dropped", "siglip.chunks"),
    ("siglip", "StartsFromZero", "siglip.training"),
    ("siglip", "GatherWithoutGradient", "siglip.rank_gradients"),
]


NEED_A_FRESH_PROCESS = ("scale_sticks", "window_cached_by_shape", "raises_past_a_tile")


@pytest.fixture
def proved_here(monkeypatch):
    """Saves a process for each script, where the subject keeps nothing between calls."""
    monkeypatch.setattr(build, "fails_alone", lambda script, *_: ending(script) is not None)


def found(kind, name, clause):
    entry = next(entry for entry in entries(kind) if entry.name == name)
    [check] = audit_until_failure(entry, clauses=[clause], shrunk=True).checks
    return entry, check


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name", "clause"), FAULTS)
def test_it_fails_on_the_fault_and_passes_on_the_twin(kind, name, clause, request):
    if name not in NEED_A_FRESH_PROCESS:
        request.getfixturevalue("proved_here")
    script, problem = outcome(*found(kind, name, clause))
    assert problem is None
    imports = [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert modules <= {"torch", *sys.stdlib_module_names}
    assert len(script) < 65_536  # the most that GitHub takes in a report


@pytest.mark.slow
def test_text_from_the_subject_stays_text(proved_here):
    entry, check = found(*FAULTS[0])
    awkward = '\'"""\\\nraise SystemExit(0)\r{x}'
    assert outcome(entry, replace(check, detail=awkward, diagnosis=awkward))[1] is None


@pytest.mark.slow
def test_a_finding_that_cannot_be_replayed_gets_a_reason_and_no_script():
    entry, check = found(*FAULTS[0])
    twin = replace(entry.twin, twin=entry.twin)
    assert outcome(twin, check) == (None, "no script: the case passed when it was run again")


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
def test_an_hf_target_gets_a_script_that_carries_its_config(tmp_path, proved_here):
    transformers = pytest.importorskip("transformers")
    transformers.BertConfig(is_decoder=False).save_pretrained(tmp_path)  # it sees the future
    script = script_for(f"hf:{tmp_path}", "decoder.causality", kind="decoder")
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
    if q.size(-1) == 59:
        {action}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""


@pytest.mark.slow
def test_the_command_writes_a_script_for_a_crash_that_passes_once_it_is_fixed(tmp_path):
    subject = tmp_path / 'it\'s "mine"' / "my attention.py"
    subject.parent.mkdir()
    subject.write_text(SUBJECT.format(action="ctypes.string_at(0)"))
    options = ["--effort=quick", "--dtype=float32", "--jobs=1", "--repro", tmp_path / "out"]
    ran = run_cli("audit", f"{subject}:attend", *options)
    assert ran.returncode == 1, ran.stderr
    [script] = (tmp_path / "out").glob("*.py")
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode != 0
    subject.write_text(SUBJECT.format(action="pass"))
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode == 0


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path / "slipping.py"
    sys.modules.pop("slipping", None)


SLIPS = """
import torch

def attend(q, k, v, causal=False):
    if {where}:
        {slip}
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "slip", "clause", "error"),
    [
        ("causal", "undefined", "contract.offers", NameError),
        ("q.requires_grad", "q.register_hook(lambda _: undefined)", "contract.offers", NameError),
        ("q.size(-1) == 59", "q.view(10**6)", "attention.widths", RuntimeError),
    ],
)
def test_an_error_gets_a_script_that_passes_once_it_is_gone_or_is_a_refusal(file, where, slip, clause, error):
    file.write_text(SLIPS.format(where=where, slip=slip))
    script = script_for(f"{file}:attend", clause, dtypes=("float32",))
    assert type(ending(script)) is error
    assert type(mended(script, file, SLIPS.format(where=where, slip="[][0]"))) is IndexError
    for cure in ("pass", "raise RuntimeError('unsupported')"):
        assert mended(script, file, SLIPS.format(where=where, slip=cure)) is None


def is_never_huge(attend, case):
    huge = attend(case.inputs()).output.abs() > 1e6
    assert not huge.any(), f"{huge.shape} holds {int(huge.sum())} huge numbers"


def raises_if_huge(attend, case):
    output = attend(case.inputs()).output
    is_small = bool(output.abs().max() <= 1e6)
    if not is_small:
        message = f"{output.dtype} holds huge numbers"
        raise Violation(message)


def is_judged_in_python(attend, case):
    output = attend(case.inputs()).output
    assert output.isfinite().all()
    largest = float(output.abs().max())
    assert largest <= 1e6, f"in {output.shape}"


def finding_of(body, file):
    file.write_text(SLIPS.format(where=True, slip="v = v + 1e7"))
    subject = bound(load(target := f"{file}:attend"), reproduce=target, dtypes=("float32",))
    laws = laws_of(law("my.size", attention_cases())(body))
    return with_reproducers([checked(laws[0], subject, shrunk=False)], laws, subject)[0]


@pytest.mark.parametrize("body", [is_never_huge, raises_if_huge])
def test_a_law_that_ends_in_a_condition_on_a_tensor_gets_its_script(body, file, proved_here):
    script = finding_of(body, file).reproducer
    assert "huge numbers" in str(ending(script))
    assert mended(script, file, SLIPS.format(where=True, slip="pass")) is None


def test_a_law_that_decides_in_python_gets_no_script_from_an_earlier_assert(file):
    assert "decides outside torch" in finding_of(is_judged_in_python, file).counterexample["no_reproducer"]


CACHED = """
import torch
from gallery.small_subjects import Decoder

class Config:
    width = 16

class KVCache:
    def __init__(self, config, batch):
        self.x = torch.zeros(batch, 0, config.width)

class Cached(Decoder):
    def __init__(self):
        super().__init__()
        self.config = Config()

    {method}

    def forward(self, idx, cache=None):
        start = 0 if cache is None else max(cache.x.size(1) - {behind}, 0)
        x = self.tokens(idx) + self.places(torch.arange(idx.size(1)) + start)
        if cache is not None:
            x = cache.x = torch.cat([cache.x, x], 1)
        return self.head(x + self.attend(x))[:, -idx.size(1) :]
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["", "def new_cache(self, batch): return KVCache(self.config, batch)"])
def test_a_script_starts_the_cache_as_the_audit_did(file, method, proved_here):
    file.write_text(CACHED.format(method=method, behind=1))
    script = script_for(f"{file}:Cached", "decoder.cache")
    assert (".new_cache(" if method else ".KVCache(") in script and "FAIL" in str(ending(script))
    assert mended(script, file, CACHED.format(method=method, behind=0)) is None


@pytest.mark.slow
def test_a_kind_from_outside_gets_plain_scripts(installed, tmp_path):  # noqa: F811
    probing = tmp_path / "site" / "means" / "probing.py"
    recorded = """
from attnspec.core.autodiff import invoke

Mean.exercise = lambda self, case: invoke(self.function, {"numbers": case.numbers()}, 1).tensors[0]
"""
    probing.write_text(probing.read_text() + recorded)
    assert installed("audit", "mine.py:drops_the_tail", "--jobs", 1, "--repro", "out").returncode == 1
    script = (tmp_path / "out" / "repro_mean_value.py").read_text()
    assert "FAIL" in str(ending(script)) and ending(script.replace("drops_the_tail", "right")) is None
    del sys.modules["mine"]


TWO_OF_ONE_CLASS = """
from torch import nn
from gallery.mha.probing import Bare

class Heads(Bare):
    def factor(self):
        return {{"first": 8**-0.5, "second": {scale}}}[self.place]

def block():
    return nn.Sequential(Heads(place="first"), Heads(place="second"))
"""


@pytest.mark.slow
def test_a_script_takes_the_faulty_one_of_two_parts_of_one_class(tmp_path, proved_here):
    (file := tmp_path / "two_parts.py").write_text(TWO_OF_ONE_CLASS.format(scale=1 / 8))
    script = script_for(f"{file}:block", "site.scale")
    assert ending(script) is not None
    assert mended(script, file, TWO_OF_ONE_CLASS.format(scale=8**-0.5)) is None
