"""A finding points at the line that is wrong, and shows it."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from attnspec.diagnose.grouping import diagnose
from attnspec.diagnose.lines import locating
from attnspec.diagnose.lines.quoting import quoted
from attnspec.loading.discovery import laws_for
from attnspec.loading.targets import load
from attnspec.report.html import to_html
from attnspec.report.model import Check, Report
from attnspec.report.text import as_string, render
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from support import bound

NUMPY = """\
import numpy as np

def f(q, k, v, mask=None, is_causal=False):
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    if is_causal:
        past = np.tril(np.ones(scores.shape[-2:], bool))
        scores = np.where(past, scores, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True) @ v
"""
TORCH = """\
import torch

def f(q, k, v, is_causal=False):
    scale = q.shape[-1] ** -0.5
    products = q @ k.mT
    scores = products * scale
    if is_causal:
        rows, columns = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        future = columns > rows
        scores = scores.masked_fill(future, -torch.inf)
    weights = scores.softmax(-1)
    out = weights @ v
    by_token = out.transpose(1, 2).contiguous()
    return by_token.transpose(2, 1)
"""
BY_HAND = """\
import torch

class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1).detach()
        ctx.save_for_backward(q, k, v, weights)
        return weights @ v

    @staticmethod
    def backward(ctx, flow):
        q, k, v, weights = ctx.saved_tensors
        d_weights = flow @ v.mT
        mean = (weights * d_weights).sum(-1, keepdim=True)
        d_scores = weights * (d_weights - mean) / q.shape[-1] ** 0.5
        return d_scores @ k, d_scores.mT @ q, weights.mT @ flow

def f(q, k, v):
    return Attention.apply(q, k, v)
"""
LOSS = """\
import torch
import torch.nn.functional as F

def f(x, y, log_temperature, bias):
    cosines = F.normalize(x, dim=-1) @ F.normalize(y, dim=-1).T
    logits = log_temperature.exp() * cosines + bias
    labels = 2 * torch.eye(len(x)) - 1
    terms = -F.logsigmoid(labels * logits)
    return terms.sum() / len(x)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finding(source, right, wrong, clause, file="slipped.py"):
    """The first failure of `clause`, once `right` is replaced by `wrong`."""
    assert source.count(right) == 1
    text = source.replace(right, wrong)
    cells = [{"cell_type": "code", "source": cell} for cell in text.split("\n\n")]
    Path(file).write_text(json.dumps({"cells": cells}) if file.endswith(".ipynb") else text)
    subject = bound(load(f"{file}:f"), effort="quick", dtypes=("float32",))
    laws = laws_for(subject.kind)
    with like_a_worker():
        checks = (check(law, subject) for law in laws if law.clause == f"{subject.kind}.{clause}")
        return diagnose([next(one for one in checks if one.counterexample)], laws, subject)[0]


def report_of(*checks, **more):
    return Report(
        kind="attention", target="f", seed=0, effort="quick", strict=False, checks=[*checks], **more
    )


def test_a_line_that_only_failing_cases_run_is_shown_first():
    found = finding(NUMPY, "bool))", "bool), 1)", "causal_edge")
    assert found.location[0] == f"{Path('slipped.py').resolve()}:8"
    rows = as_string(render(report_of(found))).splitlines()
    assert rows[3].startswith("FAIL")
    assert rows[4] == "  slipped.py:8  past = np.tril(np.ones(scores.shape[-2:], bool), 1)"


def test_an_option_whose_branch_is_never_reached_is_found():
    found = finding(NUMPY, "    if is_causal", "    elif is_causal", "combinations")
    assert "elif is_causal:" in [quote["text"] for quote in found.source]


def test_a_fault_without_a_clue_gets_no_line():
    assert finding(NUMPY, "terms.sum(-1,", "terms.sum(-2,", "output").location == []


def test_a_line_of_a_notebook_is_given_by_its_cell():
    found = finding(NUMPY, "bool))", "bool), 1)", "causal_edge", "lesson.ipynb")
    assert "lesson.ipynb, cell 2, line 6  past = np.tril(" in as_string(render(report_of(found)))


def test_the_tracer_of_a_debugger_is_put_back():
    def theirs(frame, event, argument):
        return None

    before = sys.gettrace()
    sys.settrace(theirs)
    try:
        found = finding(NUMPY, "bool))", "bool), 1)", "causal_edge")
        assert sys.gettrace() is theirs and found.location
    finally:
        sys.settrace(before)


def test_a_finding_outlives_an_error_in_the_search_for_its_line(monkeypatch):
    monkeypatch.setattr(locating, "Source", None)
    found = finding(NUMPY, "bool))", "bool), 1)", "causal_edge")
    assert found.status == "fail" and found.diagnosis and not found.location


def test_source_stays_text_and_only_three_lines_are_shown():
    Path("odd.py").write_text("x = '[bold]<img src=x>\x1b[2J'\nb\nc\nfourth\n")
    places = [f"{Path('odd.py').resolve()}:{number}" for number in range(1, 5)]
    found = quoted(Check(clause="attention.output", status="fail", location=places))
    report = report_of(found, layers={"<i>\x1b": {"heads": "4"}})
    terminal, page = as_string(render(report)), to_html(report)
    assert r"odd.py:1  x = '[bold]<img src=x>\x1b[2J'" in terminal and "&lt;img src=x&gt;" in page
    assert r"<h2>Attention in &lt;i&gt;\x1b</h2>" in page
    assert not any(text in shown for text in ("\x1b", "fourth") for shown in (terminal, page))
    assert json.loads(report.to_json())["checks"][0]["location"] == places
    assert places[0] in as_string(render(report_of(replace(found, source=[])))).replace("\n  ", "")


@pytest.mark.parametrize(
    ("source", "right", "wrong", "clause"),
    [
        (TORCH, "q.shape[-1] ** -0.5", "1 / q.shape[-1]", "output"),
        (TORCH, "products * scale", "products + scale", "output"),
        (TORCH, "columns > rows", "columns >= rows - 1", "causal_edge"),
        (TORCH, "scores = scores.masked_fill(", "scores.masked_fill(", "causal_edge"),
        (TORCH, "softmax(-1)", "softmax(-2)", "output"),
        (TORCH, "softmax(-1)", "softmax(-1).bfloat16().to(v.dtype)", "output"),
        (TORCH, "weights @ v", "weights.detach() @ v", "gradients"),
        (TORCH, "transpose(1, 2).contiguous()", "reshape(len(q), -1, *out.shape[1::2])", "output"),
        (TORCH, "q @ k.mT", "q.mul_(2) @ k.mT / 2", "inputs_unchanged"),
        (BY_HAND, "d_weights - mean", "d_weights + mean", "gradients"),
        (BY_HAND, "sum(-1,", "mean(-1,", "gradients"),
        (LOSS, "cosines + bias", "cosines - bias", "loss"),
        (LOSS, "2 * torch.eye(len(x))", "3 * torch.eye(len(x))", "loss"),
        (LOSS, "terms.sum() / len(x)", "terms.mean()", "loss"),
        (LOSS, "F.logsigmoid(labels * logits)", "(labels * logits).sigmoid().log()", "loss"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_the_slipped_line_comes_first(source, right, wrong, clause):
    assert wrong in finding(source, right, wrong, clause).source[0]["text"]
