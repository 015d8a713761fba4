"""Ranks that each hold a share of the batch train as one process does on all of it."""

from attnspec import law
from attnspec.kinds.siglip.ranks.faults import assert_like_one_process
from attnspec.kinds.siglip.ranks.loss import rank_cases


@law("siglip.rank_loss", rank_cases(needs="ranks", draws=20))
@law("siglip.rank_gradients", rank_cases(needs="ranks backward", grad="all", upstream=[1.0, -0.75], draws=20))
def test_the_ranks_agree_with_one_process_on_the_joined_batch(loss, case):
    assert_like_one_process(loss, case)
