"""A decoder reads the past and never the future."""

import torch

from attnspec import Bounded, assert_within, law
from attnspec.decoder import decoder_cases


@law("decoder.causality", decoder_cases())
def test_the_future_cannot_change_the_past(model, case):
    tokens = case.tokens(model.vocabulary)
    before = model.logits(case, tokens)
    for cut in sorted({1, case.random("cut").randrange(1, case.length), case.length - 1}):
        rewritten = case.rewritten(model.vocabulary, slice(cut, None))
        after = model.logits(case, rewritten)
        if not after[:, :cut].equal(before[:, :cut]):
            noise = model.noise(case, tokens) + model.noise(case, rewritten)
            past = Bounded(before, noise).map(lambda logits, cut=cut: logits[:, :cut])
            assert_within(after[:, :cut], past, "logits")
        leak = float(model.influence(case, tokens, slice(cut))[:, cut:].max())
        assert leak == 0, f"logits before position {cut} send a gradient of {leak:.2g} to a later token"


@law("decoder.reach", decoder_cases())
def test_earlier_tokens_change_later_logits(model, case):
    tokens, rewritten = case.tokens(model.vocabulary), case.rewritten(model.vocabulary, slice(-1))
    moved = not torch.equal(model.logits(case, tokens)[:, -1], model.logits(case, rewritten)[:, -1])
    reached = moved or model.influence(case, tokens, slice(-1, None))[:, :-1].any()
    assert reached, "the last logits ignore every earlier token"
