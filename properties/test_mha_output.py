"""A multi-head module computes the formula, however it stores its projections."""

from attnspec import assert_within, assume, law
from attnspec.mha import mha_cases


@law("mha.output", mha_cases(pairs=True))
def test_the_output_agrees_with_the_oracle(module, case):
    x, weights = module.inputs(case)
    assert_within(module(case, x, weights), module.expect(case, x, weights))


@law("mha.fusion", mha_cases(matrices="selecting"))
def test_fused_projections_equal_separate_ones(module, case):
    assume(module.fused)
    test_the_output_agrees_with_the_oracle(module, case)


@law("mha.equivariance", mha_cases(needs="non_causal", causal=False))
def test_permuting_the_tokens_permutes_the_output(module, case):
    assume(case.length > 1)
    (x, weights), order = module.inputs(case), case.permutation(case.length)
    before = module.expect(case, x, weights).around(module(case, x, weights))
    assert_within(module(case, x[:, order], weights), before.map(lambda rows: rows[:, order]))
