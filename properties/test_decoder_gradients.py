"""The backward pass differentiates what the forward pass computes."""

from attnspec import assume, law
from attnspec.core.trial import compared
from attnspec.decoder import backward, decoder_cases, slopes
from attnspec.kinds.decoder.gradients import WrongGradient

# A kink or a router may spoil one direction's finite differences, so it takes several to convict.
TO_ACQUIT, TO_CONVICT = 2, 3
SHAPES = {"length": [3, 8, 17], "batch": [2, 1], "loss": [False, True], "padding": ["", "right"]}


@law("decoder.gradients", decoder_cases(needs="gradients", gradients=True, draws=1, **SHAPES))
def test_the_gradients_give_the_slope(model, case):
    inputs = model.inputs(case)
    assume(model.logits(case, inputs).isfinite().all())
    upstream, gradients = backward(model, case)
    compared(True)
    for name, gradient in gradients.items():
        if not gradient.isfinite().all():
            raise WrongGradient(f"the gradient of {name} is not finite", upstream)
    if not any(gradient.any() for gradient in gradients.values()):
        raise WrongGradient("every gradient is zero", upstream)
    hits = misses = 0
    while hits < TO_ACQUIT and misses < TO_CONVICT:
        direction = f"direction {hits + misses}"
        claimed, measured = slopes(model, case, upstream, gradients, direction)
        is_hit = measured.admits(claimed) or not measured.value.isfinite()
        hits, misses = hits + is_hit, misses + (not is_hit)
    if misses == TO_CONVICT:
        expected = f"expected {measured.value:.6g} ± {measured.bound:.2g}"
        message = f"the slope by its gradients is {claimed:.6g}; {expected}"
        raise WrongGradient(message, upstream, direction, float(measured.bound))
