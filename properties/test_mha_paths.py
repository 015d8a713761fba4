"""Every way to execute a module gives one answer."""

from torch.nn.attention import SDPBackend

from attnspec import assert_within, assume, law
from attnspec.kinds.mha.calling import Path
from attnspec.mha import mha_cases

CASES = {"mask": [None, "shared", "each", "bias"], "matrices": "dense"}
REFERENCE = Path(grad=True)
NO_GRAD = "Under no_grad it takes another path, which gives another answer."
IN_TRAINING = "In training it takes another path, which gives another answer at dropout 0."
KERNELS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


def assert_same_on(path, name, module, case):
    scene = module.scene(case)
    assert_within(module(case, scene, path=path), module.settled(case, scene, REFERENCE), f"{name}, output")


@law("mha.paths", mha_cases(**CASES, length=[1, 3, 8, 33], pairs=True, draws=0), cause=NO_GRAD)
def test_no_grad_gives_what_grad_gives(module, case):
    assert_same_on(Path(), "under no_grad", module, case)


@law("mha.paths", mha_cases(**CASES, needs="weights", weights=True))
def test_returning_the_weights_changes_nothing(module, case):
    assume(not module.caller.spelling.weights_alone)
    assert_same_on(Path(grad=True, other_weights=True), "with its weights flag flipped", module, case)


@law("mha.paths", mha_cases(**CASES, needs="training", training=True), cause=IN_TRAINING)
def test_training_at_dropout_zero_gives_what_eval_gives(module, case):
    assert_same_on(Path(grad=True, training=True), "in training at dropout 0", module, case)


@law("mha.backends", mha_cases(**CASES, needs="backward", backward=True, draws=0))
def test_each_sdpa_backend_gives_what_the_math_backend_gives(module, case):
    scene = module.scene(case)
    assume(module.visible(scene).any(-1).all())
    output = module.settled(case, scene, REFERENCE)
    upstream = case.normal("upstream", *output.value.shape) * module.real(scene)
    expected = module.within_noise(
        lambda s: module.gradients(case, s, upstream, None, REFERENCE), case, scene
    )
    for kernel in KERNELS if module.options.device != "cpu" else KERNELS[:1]:
        path = Path(grad=True, backends=(kernel, SDPBackend.MATH))
        blame = f"torch's {kernel.name} backend"
        assert_within(module(case, scene, path=path), output, f"under {blame}, output")
        for name, found in module.gradients(case, scene, upstream, None, path).items():
            assert_within(found, expected[name], f"under {blame}, gradient of {name}")
