"""The future cannot change the past, and without a mask it does."""

import torch

from attnspec import assert_within, assume, law
from attnspec.attention import attention_cases

SEQUENCES = {"queries": None, "keys": [2, 3, 5, 17, 33, 70, 130]}


def rewritten_from(cut, case):
    old, new = case.inputs(), case.but(seed=case.seed + 1).inputs()
    past = torch.arange(case.keys)[:, None] < cut
    return old.but(q=old.q.where(past, new.q), k=old.k.where(past, new.k), v=old.v.where(past, old.v + 8))


@law("attention.causality", attention_cases(needs="causal", causal=True, **SEQUENCES, draws=20))
def test_the_future_cannot_change_the_past(attend, case):
    assume(case.rows == case.keys > 1)
    inputs, cut = case.inputs(), case.random("cut").randrange(1, case.keys)
    before = attend.expect(inputs).output.around(attend(inputs).output)
    after = attend(rewritten_from(cut, case)).output
    assert_within(after[:, :, :cut], before.map(lambda rows: rows[:, :, :cut]))


@law("attention.reach", attention_cases(needs="non_causal", causal=False, scores="zero", **SEQUENCES))
def test_without_a_mask_the_last_token_changes_the_first_output(attend, case):
    assume(case.rows == case.keys > 1)
    inputs, rewritten = case.inputs(), rewritten_from(case.keys - 1, case)
    before, after = attend.expect(inputs).output, attend.expect(rewritten).output
    assume(((after.value - before.value).abs() > after.bound + before.bound)[:, :, 0].any())
    first, second = attend(inputs).output[:, :, 0], attend(rewritten).output[:, :, 0]
    assert not first.equal(second), "the first output ignores the last token"
