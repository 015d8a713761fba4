import pytest
import torch

import attnspec
from attnspec.impl.attention import attention


def test_a_live_function_is_audited_and_global_state_is_left_alone():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    report = attnspec.assert_conforms(attention, effort="quick", dtypes=[torch.float32])
    assert report["attention.causality"].status == "pass"
    assert set(report["attention.output"].worst_ratio) == {"float32"}
    assert torch.get_rng_state().equal(state) and torch.get_num_threads() == threads


@pytest.mark.parametrize(
    "lazy",
    [
        lambda q, k, v: attention(q, k, v) * 0,
        lambda q, k, v: attention(q, k, v) * 0 + 1,
        lambda q, k, v: attention(q * 0, k, v),
    ],
    ids=["zeros", "a constant", "the mean of the values"],
)
def test_an_answer_that_ignores_the_scores_is_refused(lazy):
    with pytest.raises(AssertionError, match=r"attention\.output"):
        attnspec.assert_conforms(lazy, effort="quick")
