"""Each head attends by itself and fills its own channels. An identity for Wo lays the heads bare."""

import torch

from attnspec import assert_within, assume, law
from attnspec.mha import mha_cases


def with_bare_heads(formula, case):
    scene, weights = formula.inputs(case)
    if "o" in weights:
        weights["o"] = torch.eye(*weights["o"].shape, dtype=case.torch_dtype)
    return scene, weights


@law("mha.head_order", mha_cases(needs="formula", formula=True, draws=0))
def test_heads_are_concatenated_in_order(module, case):
    for formula, near in module.explained(case):
        formula.assert_agrees(near, *with_bare_heads(formula, near))


@law("mha.head_independence", mha_cases(needs="formula", formula=True, draws=0))
def test_rewriting_one_heads_queries_leaves_the_other_heads_alone(module, case):
    apart = [
        (formula, near) for formula, near in module.explained(case) if has_separate_heads(formula.design)
    ]
    assume(apart)
    for formula, near in apart:
        assert_heads_are_independent(formula, near)


def has_separate_heads(design):
    return design.heads > 1 and not (design.norm and design.norm.across_heads)


def assert_heads_are_independent(formula, case):
    heads = formula.design.heads
    scene, weights = with_bare_heads(formula, case)
    before = formula.expect(scene, weights).around(formula(case, scene, weights))

    def of_other_heads(channels, joined):
        return torch.arange(channels) * heads // joined != case.seed % heads

    width = weights["q"].shape[1]
    rewritten = weights["q"].where(of_other_heads(width, width), -weights["q"])
    after = formula(case, scene, weights | {"q": rewritten})
    joined = weights["v"].shape[1] * heads // formula.design.kv_heads
    assert_within(after, before.only(of_other_heads(after.shape[-1], joined)))
