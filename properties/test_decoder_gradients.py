"""The backward pass differentiates what the forward pass computes."""

from attnspec import assert_within, assume, law
from attnspec.core.errors import Violation, blaming
from attnspec.core.trial import compared
from attnspec.decoder import backward, decoder_cases, slopes

# A kink or a router may spoil one direction's finite differences, so it takes several to convict.
TO_ACQUIT, TO_CONVICT = 2, 3
NOT_THE_DERIVATIVE = (
    "The gradients are not those of the forward pass, as when a tensor is detached or a backward function is "
    "wrong. If that is intended, pass --set without=gradients."
)
SHAPES = {"length": [3, 8, 17], "batch": [2, 1], "loss": [False, True], "padding": ["", "right"]}


@law("decoder.gradients", decoder_cases(needs="gradients", gradients=True, draws=1, **SHAPES))
def test_the_gradients_give_the_slope(model, case):
    inputs = model.inputs(case)
    assume(model.logits(case, inputs).isfinite().all())
    upstream, gradients = backward(model, case)
    for name, gradient in gradients.items():
        assert gradient.isfinite().all(), f"the gradient of {name} is not finite"
    compared(True)
    if not any(gradient.any() for gradient in gradients.values()):
        raise Violation("every gradient is zero", diagnosis=NOT_THE_DERIVATIVE)
    hits = misses = 0
    while hits < TO_ACQUIT and misses < TO_CONVICT:
        claimed, measured = slopes(model, case, upstream, gradients, f"direction {hits + misses}")
        is_hit = measured.admits(claimed)
        hits, misses = hits + is_hit, misses + (not is_hit)
    if misses == TO_CONVICT:
        with blaming(NOT_THE_DERIVATIVE):
            assert_within(claimed, measured, "the slope by its gradients")
