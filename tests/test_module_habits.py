"""Things that right modules do, and callers' modes. None may stop an audit, take the blame or hide a slip."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import attnspec
from attnspec.inside.copies import copy_of
from attnspec.inside.weights import is_unset
from gallery.small_subjects import CLAUSES, Attention, Decoder, Heads, Siglip, assert_told_apart, judged

slow = pytest.mark.slow
every_kind = pytest.mark.parametrize(
    "kind", [Heads, *(pytest.param(k, marks=slow) for k in CLAUSES if k is not Heads)]
)
with_layers = pytest.mark.parametrize("kind", [Heads, pytest.param(Decoder, marks=slow)])


@every_kind
def test_it_keeps_tensors_from_before_the_audit_and_during_it(kind):
    class Keeping(kind):
        def __init__(self, slip):
            super().__init__(slip)
            self.attn = torch.ones(2, requires_grad=True).exp()
            self.history = [(self.attn, self.attn[:1])]
            self.register_buffer("cache", torch.zeros(2) + self.attn)

        def weigh(self, scores):
            self.attn = super().weigh(scores)
            self.cache[0] = self.attn.exp().mean().nan_to_num()
            return self.attn + 0 * self.cache[1].to(scores.dtype)  # a path into every earlier call

    assert_told_apart(Keeping, CLAUSES[kind])


@with_layers
def test_it_calls_its_layers_through_a_lambda(kind):
    class Closing(kind):
        def __init__(self, slip):
            super().__init__(slip)
            self.drop = nn.Dropout(0.5)
            self.dropped = lambda weights: self.drop(weights)

        def weigh(self, scores):
            return self.dropped(super().weigh(scores))

    assert_told_apart(Closing, CLAUSES[kind])


@pytest.mark.parametrize(
    "holder",
    [
        lambda layer: lambda x: layer(x),
        lambda layer: lambda x, layer=layer: layer(x),
        lambda layer: lambda x, weight=layer.weight: x @ weight.T,
        lambda layer: (lambda layers: lambda x: layers[0](x))([layer]),
        lambda layer: (lambda forward: lambda x: forward(x))(layer.forward),
        lambda layer: torch.no_grad()(lambda x: layer(x)),
    ],
)
@pytest.mark.parametrize("kept", [lambda f: f, lambda f: [f], lambda f: (f,), lambda f: {0: f}])
def test_a_copys_functions_use_the_copys_layers(holder, kept):
    def result(module):
        return (module.kept if callable(module.kept) else module.kept[0])(torch.ones(1)).item()

    original = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(original[0].weight, 2)
    original.kept = kept(holder(original[0]))
    nn.init.constant_((copied := copy_of(original))[0].weight, 3)
    assert (result(original), result(copied), result(copy_of(copied))) == (2, 3, 3)


@slow
@pytest.mark.parametrize("kind", CLAUSES)
@pytest.mark.parametrize("reentrant", [True, False])
def test_it_is_checkpointed(kind, reentrant):
    class Checkpointed(kind):
        def step(self, function, *tensors):
            return checkpoint(function, *tensors, use_reentrant=reentrant)

    assert_told_apart(Checkpointed, CLAUSES[kind])


def test_a_wrong_gradient_inside_a_reentrant_checkpoint_is_caught():
    class Detached(Heads):
        def mix(self, q, k, v):
            return super().mix(q, k.detach(), v)

        def step(self, function, *tensors):
            return checkpoint(function, *tensors, use_reentrant=True)

    assert [c.status for c in judged(Detached(), ["mha.output", "mha.gradients"])[1]] == ["pass", "fail"]


@slow
@pytest.mark.parametrize("kind", CLAUSES)
def test_it_has_an_integer_parameter(kind):
    def build(slip):
        module = kind(slip)
        module.index = nn.Parameter(torch.arange(1 if kind is Siglip else 6).expand(1, -1).clone(), False)
        if isinstance(module, Heads):
            module.table = nn.Parameter(torch.arange(6).view(2, 3), requires_grad=False)
        return module

    assert_told_apart(build, CLAUSES[kind])


@with_layers
def test_it_is_lazy(kind):
    class Lazy(kind):
        def __init__(self, slip):
            super().__init__(slip)
            self.never_called = nn.LazyBatchNorm1d()

        def linear(self, inputs, outputs):
            return nn.LazyLinear(outputs)

    assert_told_apart(Lazy, CLAUSES[kind][:2])
    judged(module := Lazy(False), [])
    assert module.qkv.has_uninitialized_params()


@slow
@pytest.mark.parametrize("kind", [Heads, Decoder])
@pytest.mark.parametrize(("garbage", "learnt"), [(math.nan, False), (math.inf, True), (-3e30, True)])
def test_it_awaits_a_checkpoint(kind, garbage, learnt):
    def build(slip):
        module = kind(slip).requires_grad_(learnt)
        for weight in module.parameters():
            weight.detach().fill_(1e-41).view(-1)[::3] = garbage
        return module

    assert "uninitialised" in " ".join(assert_told_apart(build, CLAUSES[kind]).notes)


@slow
def test_a_frozen_decoder_whose_memory_came_zeroed_is_still_judged():
    def build(slip):
        module = Decoder(slip).requires_grad_(False)
        for weight in module.parameters():
            weight.zero_()
        return module

    assert_told_apart(build, CLAUSES[Decoder])


def test_a_loss_that_awaits_a_checkpoint_is_not_trained_from_garbage():
    module = Siglip()
    module.logit_scale.detach().fill_(math.nan)
    loss, checks = judged(module, ["siglip.loss"])
    assert checks[0].status == "pass" and not loss.limits.allow("own_scalars")


def test_real_weights_stay_as_they_are():
    module = Decoder()
    module.head.bias.detach()[0] = 1e9
    assert judged(module, [], settings={"weights": "real"})[0].module.head.bias[0] == 1e9


def test_masks_and_constants_are_no_garbage():
    frozen = [torch.full((3, 3), -math.inf).triu(1), torch.full((3, 3), -1e9).triu(1), torch.tensor(5e5)]
    assert not any(map(is_unset, frozen))
    assert is_unset(torch.tensor([0, 4e-41]))


class Sinks(Heads):
    copies = 1

    def __init__(self, slip=False):
        super().__init__(slip)
        self.sinks = nn.Parameter(torch.full((2,), math.nan))

    def weigh(self, scores):
        sinks = self.sinks.view(2, 1, 1).expand(*scores.shape[:-1], self.copies)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., : scores.size(-1)]


def test_sinks_are_held_to_the_formula():
    assert_told_apart(Sinks, CLAUSES[Heads][:2])
    twice = Sinks()
    twice.copies = 2
    assert attnspec.audit(twice, effort="quick")["mha.output"].diagnosis.startswith(
        "The sink is counted twice."
    )


@slow
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_its_weights_are_normed(normed):
    def linear(self, inputs, outputs):
        return normed(nn.Linear(inputs, outputs))

    assert_told_apart(type("Normed", (Decoder,), {"linear": linear}), CLAUSES[Decoder])
    attnspec.assert_conforms(
        type("Normed", (Heads,), {"linear": linear})(), effort="quick", settings={"architecture": "other"}
    )


@slow
@pytest.mark.parametrize("kind", CLAUSES)
def test_the_caller_is_in_inference_mode_and_under_autocast(kind):
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_told_apart(kind, CLAUSES[kind])
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
        assert not torch.is_grad_enabled()


def test_the_module_comes_back_as_it_was():
    module = Heads()
    module.attn = kept = module(torch.ones(1, 3, 16))
    before = {name: value.clone() for name, value in module.state_dict().items()}
    judged(module, ["mha.gradients"])
    assert module.training and module.attn is kept and kept.grad_fn is not None
    assert all(p.equal(before[name]) and p.grad is None for name, p in module.named_parameters())


def test_a_copy_keeps_what_tensors_share():
    module = Attention()
    module.whole = torch.zeros(4, requires_grad=True) + 1
    module.part = module.whole[2:]
    copied = copy_of(module)
    copied.part.zero_()
    assert copied.whole.tolist() == [1, 1, 0, 0] and module.whole.tolist() == [1] * 4
