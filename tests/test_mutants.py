"""The steps of the benchmark of mutants, and how a mutant takes the place of loaded code."""

import runpy
import sys
import traceback
from types import ModuleType

import pytest
import torch

from benchmarks.mutants.auditing import Result
from benchmarks.mutants.counting import counted_mutants
from benchmarks.mutants.mutant import applied, mutants_in
from benchmarks.mutants.subject import Subject


def mutants_of(source, folder):
    (file := folder / "library.py").write_text(source)
    return mutants_in(str(file), range(100))


@pytest.mark.parametrize(
    ("step", "statement", "expected"),
    [
        ("operator", "y = a + b * c", {"y = a - b * c", "y = a + b / c"}),
        ("operator", "y = ~(a < b)", {"y = a < b", "y = ~(a <= b)"}),
        ("axis", "y = x.softmax(dim=-1)", {"y = x.softmax(dim=-2)", "y = x.softmax(dim=0)"}),
        ("axis", "y = torch.chunk(x, 3, 1)", {"y = torch.chunk(x, 3, 0)", "y = torch.chunk(x, 3, 2)"}),
        ("axis", "y = x.permute(0, 2, 1)", {"y = x.permute(2, 0, 1)", "y = x.permute(0, 1, 2)"}),
        ("axis", "y = einsum('ij->i', x)", {"y = einsum('ji->i', x)"}),
        ("qkv", "y = q @ k", {"y = k @ k", "y = v @ k", "y = q @ q", "y = q @ v", "y = k @ q"}),
        ("qkv", "y = m.to_q(x), m.to_k", {f"y = (m.to_{a}(x), m.to_{b})" for a, b in ("kk", "qq", "kq")}),
        ("discard", "q, k = turn(q, k)", {"turn(q, k)"}),
        ("discard", "x += y", {"x + y"}),
        ("discard", "y = f(x)", set()),
    ],
)
def test_a_step_makes_exactly_its_changes(step, statement, expected, tmp_path):
    mutants = mutants_of(f"def f(q, k, v):\n    return q, k, v\n    {statement}\n", tmp_path)
    assert {m.after for m in mutants if m.step == step and m.line == 3} == expected


@pytest.mark.parametrize(
    "move",
    ["x.transpose(-1, 0)", "torch.transpose(x, 0, 1)", "x.permute(2, 0, 1)", "x.permute((1, 2, 0))", "x.mT"],
)
def test_a_reshape_has_the_shape_of_the_transpose_and_moves_nothing(move, tmp_path):
    mutants = mutants_of(f"import torch\ndef f(x):\n    return {move}\n", tmp_path)
    (mutant,) = (m for m in mutants if m.step == "reshape")
    f, x = runpy.run_path(mutant.file)["f"], torch.arange(24).view(2, 3, 4)
    with applied(mutant):
        reshaped = f(x)
    assert torch.equal(reshaped, x.view(f(x).shape))
    assert not torch.equal(reshaped, f(x))


WRAPPED = """
def hidden(function):
    return lambda *arguments: function(*arguments)
class Base:
    def share(self, n):
        return n
class Child(Base):
    @hidden
    def share(self, n):
        return (
            super().share(6) * n
        )
REGISTRY = {"share": Child().share}
"""


def test_a_mutant_reaches_a_wrapped_method_keeps_its_line_and_is_undone(tmp_path):
    (mutant,) = mutants_of(WRAPPED, tmp_path)
    share = runpy.run_path(mutant.file)["REGISTRY"]["share"]
    with pytest.raises(ZeroDivisionError) as raised, applied(mutant):
        assert share(2) == 3
        share(0)
    frame = traceback.extract_tb(raised.tb)[-1]
    assert (frame.filename, frame.lineno) == (mutant.file, mutant.line)
    assert (mutant.line, mutant.span) == (11, (10, 12))
    assert share(2) == 12

    def shown(line, outcome="violates"):
        result = Result("child", mutant, outcome, shown=[f"{mutant.file}:{line}"])
        return result.shows_line, result.shows_statement

    assert [shown(11), shown(10), shown(9)] == [(True, True), (False, True), (False, False)]
    assert shown(11, "inconclusive") == (False, False)


LIBRARY = """
from torch import nn
class Norm(nn.Module):
    def forward(self, x):
        return x * 2
def shifted(x):
    return x + 1
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = Norm(), 2 + 3
        self.scale = 2 * 3
    def forward(self, x):
        if self.training:
            x = x - 1
        x = x * 1
        x = x[: 2 + 2]
        return shifted(self.norm(x)).view(2 * 2) * self.gain + self.scale
"""


def test_only_attention_source_that_runs_and_changes_the_output_counts(tmp_path, monkeypatch):
    (file := tmp_path / "library.py").write_text(LIBRARY)
    library = ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    exec(compile(LIBRARY, file, "exec"), vars(library))
    subject = Subject("tiny", "library", library.Attention, lambda: (torch.randn(4),))
    assert {mutant.after for mutant in counted_mutants(subject)} == {
        "return x - 1",
        "self.scale = 2 / 3",
        "return shifted(self.norm(x)).view(2 * 2) / self.gain + self.scale",
        "return shifted(self.norm(x)).view(2 * 2) * self.gain - self.scale",
    }
