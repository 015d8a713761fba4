"""Padding and packing leave each sequence as it is alone."""

from attnspec import law
from attnspec.decoder import Inputs, assert_blind, decoder_cases
from attnspec.kinds.decoder.diagnosis import wrong_packing, wrong_padding


def assert_as_alone(model, case, inputs, sequences, what):
    """`sequences` (B, L) numbers the tokens of each sequence in a row, from 1."""
    together = model.logits(case, inputs)
    alone = together.clone()
    for row, numbers in enumerate(sequences):
        for number in numbers[numbers > 0].unique():
            own = numbers == number
            alone[row, own] = model.logits(case, Inputs(inputs.tokens[row, own][None]))[0]
    model.assert_same(case, together, alone, inputs, sequences > 0, what)


@law(
    "decoder.padding",
    decoder_cases(needs="padding", padding=["none", "right", "left", "both"]),
    cause=wrong_padding,
)
@law(
    "decoder.padding",
    decoder_cases(needs="padding", padding="left", length=[3, 8, 70], batch=3, draws=0),
    cause=wrong_padding,
)
def test_padding_leaves_real_tokens_unchanged(model, case):
    inputs = model.inputs(case)
    assert_blind(model, case, inputs, ~inputs.real, inputs.real, "the padding")
    assert_as_alone(model, case, inputs, inputs.real.long(), "the padded logits")


@law("decoder.packing", decoder_cases(needs="packing", packed=True), cause=wrong_packing)
def test_packed_documents_stay_apart(model, case):
    inputs = model.inputs(case)
    last = inputs.documents == inputs.documents[:, -1:]
    assert_blind(model, case, inputs, ~last, last, "the earlier documents")
    if model.conventions["packed_positions"] == "restart":
        assert_as_alone(model, case, inputs, inputs.documents, "the packed logits")
    else:
        second = inputs.documents == 2
        assert_blind(model, case, inputs, ~second, second, "the other documents")
        future = inputs.places() == case.length - 1
        assert_blind(model, case, inputs, future, ~future, "the last token")
