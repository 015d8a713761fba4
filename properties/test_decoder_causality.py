"""A decoder reads its own past, and never the future or another sample."""

import torch

from attnspec import assume, law
from attnspec.decoder import assert_blind, decoder_cases, gradient_to
from attnspec.kinds.decoder.diagnosis import wrong_prefix

FEW = [3, 17, 70]


@law("decoder.causality", decoder_cases(loss=[False, True], padding=["", "none", "left"]))
@law("decoder.causality", decoder_cases(training=[True, False], length=FEW, loss=[False, True], draws=0))
def test_the_future_cannot_change_the_past(model, case):
    inputs = model.inputs(case)
    for cut in sorted({case.random("cut").randrange(1, case.length), case.length - 1}):
        future = inputs.places() >= cut
        assert_blind(model, case, inputs, future, ~future, f"the tokens from position {cut} on")


@law("decoder.prefix", decoder_cases(), cause=wrong_prefix)
def test_a_prefix_alone_gives_the_same_logits(model, case):
    inputs = model.inputs(case)
    shorter = [length for length in range(1, case.length) if length in model.lengths]
    assume(shorter)
    whole = model.logits(case, inputs)
    for cut in sorted({shorter[0], case.random("cut").choice(shorter)}):
        prefix = inputs[:, :cut]
        alone = model.logits(case, prefix)
        model.assert_same(case, alone, whole[:, :cut], inputs, prefix.is_real(), "the prefix's logits")


@law("decoder.reach", decoder_cases(length=FEW, draws=0), cause="The last position sees no earlier token.")
def test_earlier_tokens_change_later_logits(model, case):
    inputs = model.inputs(case)
    earlier = inputs.places() < case.length - 1
    before, after = (model.logits(case, x)[:, -1] for x in (inputs, model.rewritten(case, inputs, earlier)))
    assume(before.isfinite().all())
    reached = not torch.equal(before, after) or gradient_to(model, case, inputs, earlier, ~earlier).any()
    assert reached, "the last logits ignore every earlier token"
