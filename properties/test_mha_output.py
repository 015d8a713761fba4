"""A multi-head module computes the formula and its gradients, however it stores its projections."""

from attnspec import assert_within, assume, law
from attnspec.core.errors import blaming
from attnspec.mha import mha_cases

MASKS = [None, "shared", "each", "bias"]


@law("mha.output", mha_cases(mask=MASKS, pairs=True))
@law("mha.output", mha_cases(length=[130, 260], batch=1, matrices="selecting", draws=0))
def test_the_output_agrees_with_the_oracle(module, case):
    formula, case = module.explained(case)
    formula.assert_agrees(case, *formula.inputs(case))


@law("mha.fusion", mha_cases(matrices="selecting", draws=0))
def test_fused_projections_equal_separate_ones(module, case):
    owners = module.explained(case)[0].owners
    assume(len({parameter for parameter, _ in owners.values()}) < len(owners))
    test_the_output_agrees_with_the_oracle(module, case)


@law("mha.gradients", mha_cases(mask=MASKS, matrices="dense"))
def test_the_gradients_agree_with_the_oracle(module, case):
    formula, case = module.explained(case)
    scene, weights = formula.inputs(case)
    assume(formula.subject.visible(scene).any(-1).all())
    formula.assert_agrees(case, scene, weights)  # or a wrong forward pass would be blamed on the backward one
    upstream = case.normal("upstream", *formula(case, scene, weights).shape) * formula.subject.real(scene)
    found = formula.gradients(case, scene, weights, upstream)
    for name, expected in formula.expect_gradients(case, scene, weights, upstream).items():
        with blaming(None if found[name].any() else f"No gradient flows into {name}."):
            assert_within(found[name], expected, f"gradient of {name}")


ONCE = {"batch": 1, "length": 3, "context": None, "causal": False, "mask": None, "padding": None}


def idle(module, *_):
    return f"It holds {', '.join(module.idle)}, which never affects the output."


@law("mha.projections", mha_cases(**ONCE, matrices="dense", draws=0), cause=idle)
def test_every_projection_affects_the_output(module, case):
    assert not module.idle, f"rewriting {', '.join(module.idle)} never changes the output"
