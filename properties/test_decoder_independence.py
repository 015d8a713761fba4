"""A sample's logits depend on neither the rest of the batch nor earlier calls."""

import torch

from attnspec import law
from attnspec.decoder import assert_blind, decoder_cases

MIXED = "A sample's logits depend on the rest of the batch."


@law(
    "decoder.batch",
    decoder_cases(needs="batches", batch=[2, 3], length=[2, 3, 8, 33, 260], padding=["", "left"]),
    cause=MIXED,
)
def test_samples_do_not_mix(model, case):
    inputs, row = model.inputs(case), case.random("row").randrange(case.batch)
    own = (torch.arange(case.batch) == row)[:, None].expand(-1, case.length)
    assert_blind(model, case, inputs, ~own, own, f"the samples other than {row}")
    sample, batched = inputs[row : row + 1], model.logits(case, inputs)[row : row + 1]
    model.assert_same(case, model.logits(case, sample), batched, inputs, sample.is_real(), "its logits alone")


@law("decoder.repeatable", decoder_cases(length=[2, 8, 33], draws=0))
def test_the_same_tokens_give_the_same_logits(model, case):
    inputs, later = model.inputs(case), case.but(seed=case.seed + 1)
    first = model.logits(case, inputs)
    model.logits(later, model.inputs(later))
    model.assert_same(case, model.logits(later, inputs), first, inputs, inputs.is_real(), "the second logits")
