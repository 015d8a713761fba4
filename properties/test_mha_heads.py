"""Each head attends by itself and fills its own channels. An identity for Wo lays the heads bare."""

import torch

from attnspec import assert_within, assume, law
from attnspec.mha import Weights, mha_cases


def with_bare_heads(module, case):
    x, weights = module.inputs(case)
    return x, weights._replace(o=torch.eye(module.width, dtype=x.dtype))


@law("mha.head_order", mha_cases())
def test_heads_are_concatenated_in_order(module, case):
    x, weights = with_bare_heads(module, case)
    assert_within(module(case, x, weights), module.expect(case, x, weights))


@law("mha.head_independence", mha_cases())
def test_rewriting_one_head_leaves_the_others_alone(module, case):
    (x, old), (_, new) = with_bare_heads(module, case), with_bare_heads(module, case.but(seed=case.seed + 1))
    before = module.expect(case, x, old).around(module(case, x, old))
    assume(module.heads > 1)
    others = torch.arange(module.width) * module.heads // module.width != case.seed % module.heads
    rewritten = Weights(*(kept.where(others, fresh) for kept, fresh in zip(old, new, strict=True)))
    assert_within(module(case, x, rewritten), before.only(others))
