"""The loss that a decoder returns follows from the logits that it returns."""

from attnspec import assert_within, law
from attnspec.decoder import decoder_cases, losses
from attnspec.kinds.decoder.diagnosis import wrong_loss

IGNORING = {"needs": "loss ignored", "loss": True, "ignored": True, "padding": ["", "right"]}


@law("decoder.loss", decoder_cases(needs="loss", loss=True), cause=wrong_loss)
@law("decoder.ignored", decoder_cases(batch=[2, 3, 1], **IGNORING), cause=wrong_loss)
def test_the_loss_is_the_mean_cross_entropy_of_the_logits(model, case):
    returned, recomputed = losses(model, case)
    assert_within(returned, recomputed, "loss")
