"""The contract is found once, prints as TOML, and once pinned keeps a regression from becoming a limit."""

import json
import pickle
import tomllib
from dataclasses import FrozenInstanceError

import pytest
import torch

import attnspec
from attnspec.config import config_of
from attnspec.core.options import options_from
from attnspec.impl.attention import attention
from attnspec.impl.decoder import Decoder
from attnspec.impl.multihead import FusedMultiHeadAttention
from attnspec.impl.siglip import SigLIPLoss
from attnspec.loading.discovery import laws_for
from attnspec.report.toml import Line, to_toml
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.run.pinning import pinned_lines
from support import bound, run_cli


def pinned(thing, tmp_path):
    """The options that `attnspec contract` leaves in pyproject.toml."""
    subject = bound(thing)
    text = to_toml({"target": "mine.py:thing", "kind": subject.kind}, pinned_lines(subject))
    [entry] = config_of(tomllib.loads(text)["tool"]["attnspec"], tmp_path).targets
    return entry.options


def kept(thing, options):
    with like_a_worker():
        subject = bind(thing, options_from(**options))
        return subject, check(
            next(law for law in laws_for(subject.kind) if law.clause == "contract.kept"), subject
        )


def kernel(q, k, v, mask=None, causal=False):
    return attention(q, k, v, mask, causal=causal)


@pytest.mark.parametrize("thing", [kernel, FusedMultiHeadAttention(12, 3), Decoder, SigLIPLoss])
def test_a_subject_keeps_its_own_contract(thing, tmp_path):
    found, (subject, result) = bound(thing), kept(thing, pinned(thing, tmp_path))
    assert result.status == "pass", result.detail
    assert subject.roles == found.roles and subject.conventions.items() >= found.conventions.items()
    assert subject.limits.refused.keys() == found.limits.refused.keys()


def refusing(when):
    def regressed(q, k, v, mask=None, causal=False):
        assert not when(q, mask, causal)
        return kernel(q, k, v, mask, causal)

    return regressed


@pytest.mark.parametrize(
    ("regressed", "words"),
    [
        (lambda q, k, v, mask=None: kernel(q, k, v, mask), "the parameter causal is gone"),
        (refusing(lambda q, mask, causal: causal), "no longer takes causal"),
        (refusing(lambda q, mask, causal: q.dtype == torch.bfloat16), "no longer takes bfloat16"),
        (refusing(lambda q, mask, causal: causal and mask is not None), "with causal"),
        (refusing(lambda q, mask, causal: q.size(-1) % 8), "no longer takes every width"),
    ],
)
def test_what_was_a_new_limit_fails_once_the_contract_is_pinned(regressed, words, tmp_path):
    result = kept(regressed, pinned(kernel, tmp_path))[1]
    assert result.status == "fail" and words in result.detail
    assert kept(regressed, {})[1].status == "unsupported"


def test_a_flipped_convention_fails_once_the_contract_is_pinned(tmp_path):
    def flipped(q, k, v, mask=None, causal=False):
        return kernel(q, k, v, ~mask if mask is not None and mask.dtype == torch.bool else mask, causal)

    quick = {"effort": "quick", "dtypes": ["float32"]}
    assert attnspec.audit(flipped, **quick).verdict == "conforms"
    assert attnspec.audit(flipped, **pinned(kernel, tmp_path) | quick)["attention.mask"].status == "fail"


def test_a_required_parameter_needs_a_role():
    def tuned(q, k, v, causal=False, tiling="auto"):
        return kernel(q, k, v, causal=causal)

    assert kept(tuned, {"require": "causal"})[1].status == "pass"
    assert "tiling is required" in kept(tuned, {"require": "tiling"})[1].detail
    with pytest.raises(attnspec.AuditError, match="Did you mean 'tiling'"):
        bound(tuned, require=("tilling",))


def test_the_contract_is_a_frozen_value_that_pickles():
    contract = bound(kernel).contract()
    assert pickle.loads(pickle.dumps(contract)) == contract
    with pytest.raises(FrozenInstanceError):
        contract.limits = ()


def test_nothing_that_probing_did_to_a_module_reaches_the_laws():
    class Counting(FusedMultiHeadAttention):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    module = Counting(12, 3)
    assert bound(module).module.calls == module.calls == 0


def test_text_from_the_subject_stays_in_its_string_or_comment():
    hostile = 'a"\n[tool.other]\x7f\\ # \U0001f600'
    lines = [Line(f"role.{hostile}", hostile, hostile), Line("refuses", [hostile], hostile, [hostile])]
    document = tomllib.loads(to_toml({"target": hostile}, [*lines, Line("", "", hostile)]))
    settings = {"role": {hostile: hostile}, "refuses": [hostile]}
    assert document == {"tool": {"attnspec": {"targets": [{"target": hostile, "settings": settings}]}}}


SOURCE = """
import os

from attnspec.impl.attention import attention


def kernel(q, k, v, causal=False):
    {guard}
    if q.dim() == 2:
        open(f"probed-{{os.getpid()}}", "w").close()
        raise ValueError("needs heads")
    return attention(q, k, v, causal=causal)
"""


@pytest.mark.slow
def test_the_command_pins_a_contract_that_one_worker_finds(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE.format(guard="pass"))
    (tmp_path / "pyproject.toml").write_text(run_cli("contract", "mine.py:kernel", cwd=tmp_path).stdout)
    audit = ("audit", "--effort", "quick", "--jobs", 2, "--json", "report.json")
    assert run_cli(*audit, cwd=tmp_path).returncode == 0
    assert len(list(tmp_path.glob("probed-*"))) == 2  # one process for each command
    (tmp_path / "mine.py").write_text(SOURCE.format(guard="assert not causal"))
    assert run_cli(*audit, cwd=tmp_path).returncode == 1
    checks = json.loads((tmp_path / "report.json").read_text())["checks"]
    assert [one["clause"] for one in checks if one["status"] == "fail"] == ["contract.kept"]
