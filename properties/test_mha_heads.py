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
    formula = module.fitted()
    formula.assert_agrees(case, *with_bare_heads(formula, case))


@law("mha.head_independence", mha_cases(needs="formula", formula=True, draws=0))
def test_rewriting_one_heads_queries_leaves_the_other_heads_alone(module, case):
    formula = module.fitted()
    heads, norm = formula.design.heads, formula.design.norm
    assume(heads > 1 and not (norm and norm.across_heads))
    scene, weights = with_bare_heads(formula, case)
    before = formula.expect(scene, weights).around(formula(case, scene, weights))

    def of_other_heads(channels, joined):
        return torch.arange(channels) * heads // joined != case.seed % heads

    width = weights["q"].shape[1]
    rewritten = weights["q"].where(of_other_heads(width, width), -weights["q"])
    after = formula(case, scene, weights | {"q": rewritten})
    joined = weights["v"].shape[1] * heads // formula.design.kv_heads
    assert_within(after, before.only(of_other_heads(after.shape[-1], joined)))
