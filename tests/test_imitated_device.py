"""What an accelerator enforces, tried on an imitation. `python -m field.gpu` tries a real one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnspec
from attnspec.core.errors import AuditError
from attnspec.kinds.attention.contexts import peak_memory
from gallery.imitated_device import imitated
from gallery.small_subjects import CLAUSES, Attention, Decoder, Heads, Siglip, assert_told_apart, judged

slow = pytest.mark.slow


def test_the_imitation_enforces_its_rules():
    with imitated():
        table = torch.ones(3, 2, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            table + torch.ones(2)
        with pytest.raises(TypeError, match="float64"):
            table.to("mps").double()
        for index in (3, 0):
            with pytest.raises(RuntimeError, match="device-side assert"):
                F.embedding(torch.tensor([index], device="cuda"), table)


class OutOfSight(Decoder):
    """It looks positions up as a kernel of its own would, and its head is padded."""

    def __init__(self):
        super().__init__()
        self.tokens, self.table = None, nn.Parameter(torch.randn(9, 16))

    def embed(self, idx):
        places = torch.arange(idx.size(1), device=idx.device)
        return self.table[idx] + torch.ops.aten.embedding.default(self.places.weight, places)


class OnlyOnTheGpu(Decoder):
    def embed(self, idx):
        assert idx.is_cuda
        return super().embed(idx)


@pytest.mark.parametrize(("kind", "tokens"), [(OutOfSight, 9), (OnlyOnTheGpu, 11)])
def test_a_decoders_limits_are_found_without_a_device_side_assert(kind, tokens):
    with imitated() as device:
        model, checks = judged(kind(), ["decoder.ignored"], device="cuda")
    assert not device.poisoned and checks[0].status == "pass"
    assert (model.ignore_index, model.limits.sizes["length"][-1], len(model.alphabet)) == (-1, 20, tokens)


def test_a_modules_table_of_positions_is_not_overrun():
    class Placed(Heads):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.ones(20, 16))

        def forward(self, x):
            return super().forward(x * self.turns[torch.arange(x.size(1), device=x.device)])

    with imitated() as device:
        module, checks = judged(Placed(), ["mha.output"], device="cuda")
    assert not device.poisoned and checks[0].status == "pass" and module.limits.sizes["length"][-1] == 17


@slow
@pytest.mark.parametrize("kind", CLAUSES)
def test_a_device_without_float64_is_not_blamed(kind):
    with imitated():
        report = attnspec.assert_conforms(kind(), device="mps", effort="quick")
    assert not any("float64" in check.detail for check in report.checks if check.rejected)
    assert not any(why.startswith("raises TypeError") for why in report.limits.values())


def test_asking_for_a_dtype_that_the_device_lacks_is_a_clear_error():
    with imitated():
        with pytest.raises(AuditError, match="has no float64"):
            attnspec.audit(Attention(), device="mps", dtypes="float64")
        with pytest.raises(AuditError, match="cannot be moved to 'mps'"):
            attnspec.audit(Heads().double(), device="mps")


def test_the_named_card_is_current_during_the_audit_alone():
    class OnTheCurrentCard(Heads):
        def weigh(self, scores):
            return super().weigh(scores + torch.zeros(1, device="cuda"))

    with imitated() as device:
        assert judged(OnTheCurrentCard(), ["mha.output"], device="cuda:1")[1][0].status == "pass"
        assert device.current == 0


def test_the_memory_guard_reads_the_device():
    with imitated() as device:
        before, device.peak = peak_memory(), 2**40
        assert peak_memory() - before >= 2**40


@slow
@pytest.mark.parametrize(
    ("kind", "clauses"),
    [(Heads, CLAUSES[Heads]), (Decoder, ("decoder.causality", "decoder.prefix")), (Siglip, CLAUSES[Siglip])],
)
def test_products_in_tf32_are_allowed_for(kind, clauses):
    with imitated(matmul_tf32=True):
        assert assert_told_apart(kind, clauses, device="cuda").conventions["float32_products"] == "tf32"


@slow
def test_convolutions_in_tf32_are_allowed_for_where_there_are_any():
    class Pointwise(nn.Conv1d):
        def forward(self, x):
            return super().forward(x.mT).mT

    class Convolving(Heads):
        def linear(self, inputs, outputs):
            return Pointwise(inputs, outputs, 1)

    with imitated(cudnn_tf32=True):
        assert_told_apart(Convolving, ["mha.output"], device="cuda")
        assert judged(Heads(), [], device="cuda")[0].conventions["float32_products"] == "float32"
        forbidden = {"float32_products": "float32"}
        assert judged(Convolving(), ["mha.output"], device="cuda", settings=forbidden)[1][0].status != "pass"
