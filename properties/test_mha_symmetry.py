"""Laws that relate two calls of a module, whatever it holds."""

import torch

from attnspec import assert_within, assume, law
from attnspec.core.errors import Undecided, blaming
from attnspec.kinds.mha.patterns import sees_unknown_keys
from attnspec.mha import mha_cases


@law("mha.determinism", mha_cases(draws=0))
def test_the_same_call_gives_the_same_output(module, case):
    scene = module.scene(case)
    first = module(case, scene)
    module(case, scene.map(torch.neg))
    again = module(case, scene)
    real = module.real(scene).expand_as(first)
    assert first[real].isfinite().all(), "a real token's output is not finite"
    if not first[real].equal(again[real]):  # a kernel may sum in a varying order, by far less than its bound
        assert_within(again, module.rounding(case, scene, first))


@law("mha.batch_independence", mha_cases(batch=[2, 3]))
def test_a_sample_gives_alone_what_it_gives_in_a_batch(module, case):
    assume(case.batch > 1 and module.adapt(case.but(batch=1)).batch == 1)
    scene, sample = module.scene(case), case.random("sample").randrange(case.batch)

    def pick(tensor):
        return tensor if tensor is None or len(tensor) == 1 else tensor[sample, None]

    alone = scene.map(pick).but(mask=pick(scene.mask), padding=pick(scene.padding), sample=sample)
    assert_within(module(case, alone), module.settled(case, scene).map(pick))


@law(
    "mha.equivariance", mha_cases(needs="non_causal", causal=False, mask=None, padding=None, positions=False)
)
def test_permuting_the_tokens_permutes_the_output(module, case):
    design = module.formula.design if module.formula else None
    assume(case.length > 1 and not module.window and not (design and (design.rotary or design.alibi)))
    assume(not sees_unknown_keys(module))
    scene, order = module.scene(case), case.permutation(case.length)
    expected = module.settled(case, scene).map(lambda rows: rows[:, order])
    output = module(case, scene.but(x=scene.x[:, order]))
    if design is None and not expected.admits(output):
        if not only_misplaces(module, case, scene, output):
            raise Undecided("it depends on positions, which an unknown architecture may do on purpose")
        with blaming("Its outputs land on other tokens, as when the sides of a grid are swapped."):
            assert_within(output, expected)
    assert_within(output, expected)


def only_misplaces(module, case, scene, output):
    """Whether permuted tokens gave the same rows in another order. Positions would have changed the rows."""
    before = module.settled(case, scene)
    if case.dtype not in ("float32", "float64") or before.admits(output):  # 16 bits blur rows together
        return False
    exact = "donot_use_mm_for_euclid_dist"
    nearest = torch.cdist(output[0].double(), before.value[0], compute_mode=exact).argmin(-1)
    return len(nearest.unique()) == case.length and before.map(lambda rows: rows[:, nearest]).admits(output)
