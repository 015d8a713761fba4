"""The loss and its four gradients are the oracle's, within the derived bounds."""

from attnspec import assert_within, law
from attnspec.siglip import siglip_cases

UPSTREAM = [1.0, -0.75]


@law("siglip.loss", siglip_cases(pairs=True, draws=20))
def test_the_loss_agrees_with_the_oracle(loss, case):
    batch = loss.batch(case)
    expected = loss.expect(batch).loss
    assert_within(loss(batch).loss, expected, "loss")


@law("siglip.tower_gradients", siglip_cases(needs="backward", grad="towers", upstream=UPSTREAM, pairs=True))
@law(
    "siglip.temperature_gradient",
    siglip_cases(needs="backward temperature_backward", grad="temperature", upstream=UPSTREAM, pairs=True),
)
@law(
    "siglip.bias_gradient",
    siglip_cases(needs="backward bias_backward", grad="bias", upstream=UPSTREAM, pairs=True),
)
def test_gradients_agree_with_the_oracle(loss, case):
    batch = loss.batch(case)
    expected = loss.expect(batch, backward=True)
    result, gradients = loss(batch, loss.wrt(case)), expected.gradients(case.upstream)
    for name, gradient in result.gradients(case.upstream).items():
        assert_within(gradient, gradients[name], f"d{name}")


@law(
    "siglip.normalise_switch",
    siglip_cases(needs="normalise_switch", normalise=[True, False], grad=["", "all"]),
)
def test_the_switch_says_whether_rows_are_normalised(loss, case):
    loss.assert_agrees(case)
