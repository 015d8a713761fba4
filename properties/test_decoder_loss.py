"""The loss that a decoder returns follows from the logits that it returns."""

from attnspec import assert_within, law
from attnspec.decoder import decoder_cases


@law("decoder.loss", decoder_cases(needs="loss", loss=True))
def test_the_loss_is_the_mean_cross_entropy_of_the_logits(model, case):
    returned, recomputed = model.losses(case)
    assert_within(returned, recomputed, "loss")
