"""Without a mask, attention knows nothing of order."""

from attnspec import assert_within, assume, law
from attnspec.attention import attention_cases

UNMASKED = {"needs": "non_causal", "causal": False, "keys": [2, 5, 17, 70, 130]}


@law("attention.equivariance", attention_cases(**UNMASKED, queries=None))
def test_permuting_the_tokens_permutes_the_output(attend, case):
    assume(case.rows == case.keys)
    x, order = case.inputs(), case.permutation(case.keys)
    permuted = x.but(q=x.q[:, :, order], k=x.k[:, :, order], v=x.v[:, :, order])
    expected = attend.expect(x).output.around(attend(x).output)
    assert_within(attend(permuted).output, expected.map(lambda rows: rows[:, :, order]))


@law("attention.key_order", attention_cases(**UNMASKED))
def test_permuting_keys_with_their_values_changes_nothing(attend, case):
    x, order = case.inputs(), case.permutation(case.keys)
    expected = attend.expect(x).output.around(attend(x).output)
    assert_within(attend(x.but(k=x.k[:, :, order], v=x.v[:, :, order])).output, expected)
