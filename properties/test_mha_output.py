"""A multi-head module computes the formula and its gradients, however it stores its projections."""

from functools import partial

import torch

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.errors import blaming
from attnspec.inside.slopes import NOT_THE_SLOPE, slope_of
from attnspec.kinds.mha.calling import Path
from attnspec.kinds.mha.oracle import attention_of
from attnspec.kinds.mha.storage import indices_of
from attnspec.mha import mha_cases

MASKS = [None, "shared", "each", "bias"]
FORMULA = {"needs": "formula", "formula": True}


@law("mha.output", mha_cases(**FORMULA, mask=MASKS, pairs=True))
@law("mha.output", mha_cases(**FORMULA, length=[130, 260], batch=1, matrices="selecting", draws=0))
def test_the_output_agrees_with_the_oracle(module, case):
    module.assert_agrees(case)


@law("mha.fusion", mha_cases(**FORMULA, matrices="selecting", draws=0))
def test_fused_projections_equal_separate_ones(module, case):
    owners = module.fitted().owners.values()
    assume(len({parameter for parameter, _ in owners}) < len(owners))
    module.assert_agrees(case)


@law(
    "mha.gradients",
    mha_cases(needs="formula backward", formula=True, backward=True, mask=MASKS, matrices="dense"),
)
def test_the_gradients_agree_with_the_oracle(module, case):
    formula = module.fitted()
    scene, weights = formula.inputs(case)
    assume(module.visible(scene).any(-1).all())
    formula.assert_agrees(case, scene, weights)  # or a wrong forward pass would be blamed on the backward
    upstream = case.normal("upstream", *formula(case, scene, weights).shape) * module.real(scene)
    found = formula.gradients(case, scene, weights, upstream)
    for name, expected in formula.expect_gradients(case, scene, weights, upstream).items():
        with blaming(None if found[name].any() else f"No gradient flows into {name}."):
            assert_within(found[name], expected, f"gradient of {name}")


@law("mha.backward", mha_cases(needs="backward", backward=True, length=[3, 8], matrices="dense", draws=0))
def test_a_finite_gradient_reaches_the_tokens(module, case):
    scene = module.scene(case)
    assume(module.visible(scene).any(-1).all())
    upstream = case.normal("upstream", *module(case, scene).shape) * module.real(scene)
    found = module.gradients(case, scene, upstream, None, Path(grad=True))
    for name, gradient in found.items():
        assert gradient.isfinite().all(), f"the gradient of {name} is not finite"
    assert any(found[name].any() for name in scene.tokens), "no gradient reaches the tokens"


@law("mha.backward", mha_cases(needs="backward", backward=True, length=5, batch=2, matrices="dense", draws=0))
def test_the_gradients_are_the_slopes_of_the_forward_pass(module, case):
    """Where no formula gives them, along a random direction of the tokens and one of the weights."""
    scene = module.scene(case)
    assume(
        not module.formula and case.dtype in ("float32", "float64") and module.visible(scene).any(-1).all()
    )
    output = module.settled(case, scene)
    upstream = case.normal("upstream", *output.value.shape).double() * module.real(scene)
    found = module.gradients(case, scene, upstream, None, Path(grad=True))
    noise = output.bound.where(module.real(scene), 0).max() * upstream.norm()
    moves = {"x": case.normal("move", *scene.x.shape), "parameters": torch.zeros_like(module.values)}
    for name, index in indices_of(module.module).items():
        size = module.values[index].square().mean().sqrt() * (name in module.learnt)
        moves["parameters"][index] = size * case.normal(name, *index.shape).float()

    def value_at(name, step):
        x, values = (
            start + step * moves[one] * (one == name)
            for one, start in (("x", scene.x), ("parameters", module.values))
        )
        return (module(case, scene.but(x=x), values).double().where(module.real(scene), 0) * upstream).sum()

    for name, move in moves.items():
        with blaming(f"{NOT_THE_SLOPE} If that is intended, pass --set without=backward."):
            claimed = (found[name].cpu().double() * move).sum()
            assert_within(claimed, slope_of(partial(value_at, name), noise), f"the slope along {name}")


@law("mha.weights", mha_cases(needs="weights", weights=True, mask=MASKS))
def test_the_weights_that_it_returns_are_the_softmax(module, case):
    if not (formula := module.formula):
        return assert_weights_are_shares_of_the_visible_keys(module, case)
    scene, weights = formula.inputs(case)
    found = module.attention_weights(case, scene, formula.stored(weights))
    expected = attention_of(scene, weights, formula.design).weights
    if found.shape[1] == 1 < formula.design.heads:
        mean, p = expected.value.mean(1, keepdim=True), module.precision(case.torch_dtype)
        rounding = (2 * p.u + formula.design.heads * p.u_sum) * mean + p.tiny  # of the sum and its quotient
        expected = Bounded(mean, expected.bound.mean(1, keepdim=True) + rounding)
    return assert_within(found, expected.only(module.real(scene)[:, None]), "weights")


def assert_weights_are_shares_of_the_visible_keys(module, case):
    """With no formula for the whole, this much still holds. A sink may take a share of its own."""
    scene, p = module.scene(case), module.precision(case.torch_dtype)
    found, rows = module.attention_weights(case, scene).double(), module.real(scene)[:, None]
    shares = found.clamp(0, 1) * module.visible(scene)[:, None]
    if not any("sink" in name for name, _ in module.module.named_parameters()):
        shares = shares / shares.sum(-1, keepdim=True).clamp(min=p.tiny)
    rounding = 4 * p.u + found.shape[-1] * p.u_sum  # an exponential, a sum, a quotient and a mean
    assert_within(found, Bounded(shares, torch.full_like(shares, rounding)).only(rows), "weights")


ONCE = {"batch": 1, "length": 3, "context": None, "causal": False, "mask": None, "padding": None}


def idle(module, *_):
    return f"It holds {', '.join(module.idle)}, which never affects the output."


@law("mha.projections", mha_cases(**ONCE, matrices="dense", draws=0), cause=idle)
def test_every_projection_affects_the_output(module, case):
    assert not module.idle, f"rewriting {', '.join(module.idle)} never changes the output"
