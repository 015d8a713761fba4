"""Slow and compiled subjects get few cases, well chosen, and the report says what that left out."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import attnspec
from attnspec.impl.attention import attention
from attnspec.loading.discovery import discover
from attnspec.search.covering import generate
from gallery import ROOT, entries
from gallery.judge import bound
from support import check_clause, run_cli


def test_a_compiled_subject_gets_few_shapes_with_many_values():
    subject = bound(next(e for e in entries("attention") if e.name == "eager"), settings={"pace": "compiled"})
    laws = [law for law in discover() if law.kind == "attention"]
    cases = [case for law in laws for case in generate(law.cases, subject, law.name) if not case.trace]
    shapes = {(case.dtype, *map(case.size, case.ladders)) for case in cases}
    assert len(shapes) < 20 and len(cases) > 50 * len(shapes)
    assert any("Left out" in note for note in subject.notes)


@pytest.mark.parametrize("seed", range(3))
def test_a_law_of_self_attention_keeps_as_many_queries_as_keys(seed):
    eager = next(e for e in entries("attention") if e.name == "eager")
    subject = bound(eager, settings={"pace": "compiled"}, effort="quick", seed=seed)
    laws = [law for law in discover() if law.clause in ("attention.causality", "attention.reach")]
    assert {case.rows == case.keys for law in laws for case in generate(law.cases, subject, law.name)} == {
        True
    }


def test_a_compiled_function_never_falls_back_to_eager():
    graphs = CompileCounter()
    compiled = torch.compile(lambda q, k, v: attention(q, k, v), backend=graphs, dynamic=False)
    limit = torch._dynamo.config.cache_size_limit
    attnspec.assert_conforms(compiled, effort="quick", dtypes="float32", settings={"pace": "compiled"})
    assert graphs.frame_count > limit == torch._dynamo.config.cache_size_limit


def test_a_refusal_does_not_leave_a_compiled_function_uncompiled():
    def picky(q, k, v):
        for x in (q, k, v):
            if x.dtype == torch.float64:
                raise TypeError("no float64")
        return attention(q, k, v) + torch.compiler.is_compiling()

    compiled = torch.compile(picky, backend="eager")
    assert check_clause(compiled, "attention.output", settings={"pace": "compiled"}).status == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "words"), [("attention", 0, "Left out"), ("faulty_attention", 1, "keys > 64")]
)
def test_the_triton_example(name, status, words):
    pytest.importorskip("triton")
    target = f"{ROOT}/examples/triton_attention.py:{name}"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ran = run_cli("audit", target, "--effort", "quick", "--jobs", 1, "--set", "pace=slow", "--device", device)
    assert ran.returncode == status and words in " ".join(ran.stdout.split())
