"""A token sees what its rule, its mask and its padding allow: no more, and no less."""

import torch

from attnspec import assert_within, assume, law
from attnspec.kinds.mha.diagnosis import leak_cause
from attnspec.kinds.mha.leaks import LOUD, Rewrite, rewritten
from attnspec.kinds.mha.patterns import at_longest, sees_unknown_keys
from attnspec.mha import mha_cases


def assert_unseen(module, case, scene, keys):
    """Rewriting `keys`, (B, S), moves no output from which they are hidden."""
    rewrite = Rewrite.of(module, case, scene, keys)
    assume(keys.any() and rewrite.blind.any())
    assert_within(module(case, rewrite.after), module.settled(case, scene).only(rewrite.blind))


@law(
    "mha.causality",
    mha_cases(needs="causal", causal=True, length=[2, 3, 5, 8, 17, 33, 70, 130, 260]),
    cause=leak_cause,
)
def test_the_future_cannot_change_the_past(module, case):
    assume(case.length > 1)
    future = torch.arange(case.length) >= case.random("cut").randrange(1, case.length)
    scene = module.scene(case)
    assume(not module.crosses(scene))
    assert_unseen(module, case, scene, future[None])


@law("mha.padding", mha_cases(needs="padding", padding=["right", "scattered"]), cause=leak_cause)
def test_padding_cannot_change_a_real_token(module, case):
    scene = module.scene(case)
    assert_unseen(module, case, scene, ~scene.padding)


@law("mha.visibility", mha_cases(draws=20), cause=leak_cause)
def test_a_hidden_key_changes_nothing(module, case):
    scene = module.scene(case)
    assume(module.may_hide(scene))
    keys = torch.arange(module.visible(scene).shape[-1])
    tried = {0, case.random("key").randrange(len(keys)), len(keys) - 1}
    hidden = [key for key in tried if (~module.reachable(scene)[..., key, None] & module.real(scene)).any()]
    assume(hidden)
    for key in hidden:
        assert_unseen(module, case, scene, (keys == key)[None])


@law("mha.visibility", mha_cases(length=[2, 3, 5, 8, 17, 33, 70, 130]))
def test_a_visible_key_changes_something(module, case):
    case = case.but(dtype="float64" if case.dtype == "float64" else "float32")  # 16 bits lose faint keys
    is_on_a_grid = module.caller.spelling.shape.rank > 1  # where a stride may drop keys at only some sizes
    if sees_unknown_keys(module) or (is_on_a_grid and not module.formula):
        return assert_tokens_mix(module, case)
    is_softmax = module.limits.allow("formula") or module.limits.allow("sites")
    if not is_softmax and case.length > 3:  # a recurrent state may forget a far token
        assume(module.adapt(case.but(length=3)).length > 3)
        return assert_tokens_mix(module, case)
    scene = module.scene(case)
    visible, before = module.visible(scene) & module.real(scene), module(case, scene)
    keys = torch.arange(visible.shape[-1])
    for key in {0, case.random("key").randrange(len(keys)), len(keys) - 1}:
        deaf = visible[..., key]
        for gain in (1, LOUD, -LOUD):  # one of these wins some weight, however peaked the row
            other = rewritten(module, case, scene, (keys == key)[None], gain)
            deaf = deaf & (module(case, other) == before).all(-1)
        if deaf.any():  # unless q and k are normed. Smaller weights then flatten the row
            gentle = module.values / 4
            deaf = deaf & (module(case, other, gentle) == module(case, scene, gentle)).all(-1)
        assert not deaf.any(), f"the token at {deaf.nonzero()[0].tolist()} does not see key {key}"
    if scene.sources:
        other = scene.but(sources=tuple(-source for source in scene.sources))
        assert not module(case, other).equal(before), "the second sequence is accepted and ignored"
    return None


def assert_tokens_mix(module, case):
    """All that is true of every window, stride and pool: half of the tokens reach something else."""
    case = at_longest(module, case).but(mask=None, padding=None)
    scene = module.scene(case)
    before = module(case, scene)
    if module.crosses(scene):
        other, others = scene.but(sources=tuple(-source for source in scene.sources)), slice(None)
    else:
        assume(case.length > 1)
        half = case.permutation(case.length) < (case.length + 1) // 2
        half[0], half[-1] = True, False  # so that a causal rule lets something through
        other = rewritten(module, case, scene, half[None]).but(negated=True)  # a kept tensor may be the keys
        others = slice(None) if module.is_pooled else ~half
    assert not module(case, other)[:, others].equal(before[:, others]), "no token sees any other"
