"""What probing makes of a loss: its roles, its promises, its offers and its family."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnspec
from attnspec.core.errors import AuditError
from attnspec.core.options import Options
from attnspec.kinds.siglip.probing import unprobed
from attnspec.kinds.siglip.reading import Reader
from attnspec.kinds.siglip.signature import read_roles
from attnspec.loading.discovery import discover
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.run.pinning import pinned_lines
from gallery import entries
from gallery.siglip import correct, distributed, probing
from gallery.siglip.correct import dense, logits_of, unit


def bound(loss, kind=None, **settings):
    with like_a_worker():
        return bind(loss, Options(kind=kind, settings=settings, dtypes=("float32",)))


def audited(loss, **options):
    return attnspec.audit(loss, effort="quick", dtypes=("float32",), **options)


def picks_the_match(logits):
    return F.cross_entropy(logits, torch.arange(len(logits)))


def both_ways(image, text, logit_scale, logit_bias=None):
    logits = logit_scale * image @ text.T + (0 if logit_bias is None else logit_bias)
    return (picks_the_match(logits) + picks_the_match(logits.T)) / 2


def one_way(anchors, positives, temperature=0.07):
    return picks_the_match(unit(anchors) @ unit(positives).T / temperature)


class BothViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.guard = 0.5, 1e-8

    def forward(self, first, second):
        rows = F.normalize(torch.cat([first, second]), eps=self.guard)
        logits = (rows @ rows.T / self.temperature).fill_diagonal_(-torch.inf)
        return F.cross_entropy(logits, torch.arange(len(rows)).roll(len(first)), reduction="sum")


def hinge(x, y, t, b):
    return (1 - (2 * torch.eye(len(x)) - 1) * logits_of(x, y, t, b)).relu().sum() / len(x)


def squares(x, y, t, b):
    return (logits_of(x, y, t, b) - torch.eye(len(x))).square().mean()


def distance_loss(x, y, margin=1.0, power=1.0):
    return (unit(x) - unit(y)).norm(dim=-1).pow(power).mean() + margin


@pytest.mark.parametrize(
    ("loss", "seeming"),
    [
        (both_ways, "CLIP's symmetric softmax"),
        (lambda x, y, t: both_ways(unit(x), unit(y), t.exp()), "CLIP's symmetric softmax"),
        (one_way, "InfoNCE"),
        (lambda x, y, t, b: picks_the_match(logits_of(x, y, t, b).T), "InfoNCE"),
        (BothViews(), "NT-Xent"),
        (hinge, "another sort of loss"),
        (squares, "another sort of loss"),
        (lambda image, text, logits, labels, logit_scale: logits.sum(), "more than a loss of two towers"),
        (distance_loss, "another sort of loss"),
    ],
)
def test_another_loss_is_told_for_what_it_is(loss, seeming):
    with pytest.raises(AuditError, match=f"seems to be {seeming}"):
        bound(loss)


def test_a_loss_that_is_said_to_be_siglip_is_held_to_it():
    def sig_lip_loss(x, y, t, b):
        return both_ways(x, y, t, b)

    (law,) = (law for law in discover() if law.clause == "siglip.loss")
    for subject in bound(sig_lip_loss), bound(hinge, "siglip"):
        assert check(law, subject, shrunk=False).status == "fail"


@pytest.mark.parametrize("entry", [one for one in entries("siglip") if one.fault], ids=lambda one: one.name)
def test_no_fault_passes_for_another_loss(entry):
    loss = unprobed(entry.subject() if isinstance(entry.subject, type) else entry.subject, Options())
    Reader(loss, is_held_to_siglip=False).read(read_roles(loss, loss.function, seats=()))
    assert loss.roles.keys() >= {"temperature", "bias"}


def test_a_guard_is_not_taken_for_a_missing_bias():
    def loss(x, y, t, guard=1e-8):
        return correct.total(logits_of(x, y, t, 0, lambda rows: rows / (rows.norm(dim=-1)[:, None] + guard)))

    with pytest.raises(AuditError, match=r"Cannot find the loss's bias\. .*--set role\.NAME=bias"):
        bound(loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "quote"),
    [
        (probing.prime_as_it_is, "its parameter t_prime"),
        (probing.StartsAsALogarithm(), "its starting value logit_scale = 2.3026"),
    ],
)
def test_a_broken_promise_is_quoted_with_the_setting_that_overrides_it(loss, quote):
    report = audited(loss)
    diagnosis = report["siglip.loss"].diagnosis
    assert report.verdict == "violates" and quote in diagnosis and "--set temperature=linear" in diagnosis
    assert audited(loss, settings={"temperature": "linear"}).verdict == "conforms"


def test_the_user_gives_roles_to_arguments_and_to_attributes():
    def loss(x, y, b, t, me, everyone, pieces=None):
        return correct.in_strips(x, y, b, t, pieces or 64) / everyone + me

    told = {"b": "temperature", "t": "bias", "me": "rank", "everyone": "world_size", "pieces": "chunk_size"}
    subject = bound(loss, "siglip", **{f"role.{name}": role for name, role in told.items()})
    assert subject.roles == {role: name for name, role in told.items()}
    swapped = bound(correct.Anonymous(), "siglip", **{"role.first": "temperature", "role.second": "bias"})
    assert swapped.slots["temperature"].name == "first"


def test_a_parameter_that_is_left_alone_is_counted():
    subject = bound(
        lambda x, y, t, b, chunk_size=4, weight=1: dense(x, y, t, b), **{"role.chunk_size": "default"}
    )
    assert subject.unexercised == ["chunk_size", "weight"] and not subject.limits.allow("chunk_size")
    assert bound(probing.switch_of_the_divisor).unexercised == ["normalize"]


def test_a_verdict_on_one_rank_says_so():
    alone, spread = bound(distributed.RingOfRanks()), bound(distributed.RingOfRanks(), world_size="2")
    assert alone.unexercised == ["rank", "world_size"] and "one rank only" in alone.caveats[0]
    assert not spread.unexercised and not spread.caveats
    assert {"siglip.rank_loss", "siglip.rank_gradients"} <= {offer.clause for offer in spread.offers}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "feature"),
    [(probing.wholly_detached, "backward"), (probing.reshaped_into_chunks, "uneven_chunks")],
)
def test_an_offer_may_be_declared_out(loss, feature):
    assert audited(loss, settings={"without": feature}).verdict == "conforms"


@pytest.mark.slow
def test_clips_model_is_told_for_what_it_is():
    transformers = pytest.importorskip("transformers")
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(AuditError, match="seems to be CLIP's"):
        bound(transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=tower)))


@pytest.mark.slow
def test_a_pinned_contract_holds_until_a_convention_flips_or_an_option_goes():
    def pinned_to(loss):
        lines = [line for line in pinned_lines(bound(loss)) if line.key]
        assert len({line.key for line in lines}) == len(lines)
        return {
            line.key: line.value if isinstance(line.value, str) else ",".join(line.value) for line in lines
        }

    def first(x, y, t, b, normalize=True, rank=0, world_size=1, weight=1):
        return probing.with_a_switch(x, y, t, b, normalize)

    def flipped(x, y, t, b, normalize=True, rank=0, world_size=1, weight=1):
        return first(x, y, t.log(), b, normalize)

    settings = pinned_to(first)
    verdicts = [audited(loss, settings=settings).verdict for loss in (first, flipped, dense)]
    assert verdicts == ["conforms", "violates", "violates"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda x, y, t, b: -correct.total(t * x @ y.T + b), "The loss has the wrong sign."),
        (probing.temperature_divides, "The temperature divides"),
    ],
)
def test_a_fault_that_distorts_the_reading_is_still_named(loss, cause):
    assert cause in audited(loss)["siglip.loss"].diagnosis


@pytest.mark.parametrize(("sign", "verdict"), [(1, "conforms"), (-1, "violates")])
def test_a_loss_for_one_batch_size_is_judged_at_that_size(sign, verdict):
    class ForSix(nn.Module):
        def __init__(self):
            super().__init__()
            self.batch = 6

        def forward(self, x, y, temperature, bias):
            logits = temperature * x @ y.T + sign * bias
            return -F.logsigmoid((2 * torch.eye(self.batch) - 1) * logits).sum() / self.batch

    assert audited(ForSix()).verdict == verdict
