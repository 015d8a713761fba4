"""A port computes what its original does."""

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.errors import Violation
from attnspec.decoder import decoder_cases, first_layer_to_differ
from attnspec.infer.attempt import attempt


@law("decoder.against", decoder_cases(needs="against", against=True, padding=["", "right", "left"]))
def test_a_port_gives_the_logits_of_its_original(port, case):
    original = port.original
    case = original.adapt(case)
    inputs = min(port, original, key=lambda model: len(model.alphabet)).inputs(case)
    ours, theirs = port.logits(case, inputs), attempt(lambda: original.logits(case, inputs)).value
    assume(theirs is not None)  # what the original cannot do is not the port's fault
    shared = slice(int(max(port.alphabet[-1], original.alphabet[-1])) + 1)  # a head may be padded beyond
    noise = port.noise(case, inputs) + original.noise(case, inputs)
    expected = Bounded(theirs[..., shared], noise).only(inputs.is_real()[..., None])
    try:
        assert_within(ours[..., shared], expected, "logits")
    except Violation as violation:
        layer = first_layer_to_differ(port, original, case, inputs)
        diagnosis = layer and f"The first layer to differ from the original is {layer}."
        raise type(violation)(str(violation), **violation.evidence, diagnosis=diagnosis) from None
