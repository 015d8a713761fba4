"""The site laws pass each way of writing attention, and name the cause and the line of each slip."""

import linecache
import math
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnspec import audit
from attnspec.core.errors import Discard, Undecided, Violation
from attnspec.core.options import Options
from attnspec.decoder import DecoderCase
from attnspec.inside.sites.inspection import RULES, folded
from attnspec.inside.sites.summary import layers_of
from attnspec.kinds.decoder import probing as decoders
from attnspec.kinds.mha import probing as modules
from attnspec.mha import MhaCase
from attnspec.run.inline import like_a_worker
from gallery.mha import layered
from gallery.mha.layered import HEADS, WIDTH, Layer, turned
from support import check_clause

SCALE = WIDTH**-0.5


def layer(attributes=None, **methods):
    torch.manual_seed(0)
    return type("Layer", (Layer,), methods)(**attributes or {})


def inspected(module, length=9, **settings):
    """Without the cost of probing."""
    with like_a_worker():
        if isinstance(module, Model):
            model = decoders.unprobed(module, Options(settings=settings))
            model.alphabet = torch.arange(11)
            return model.inspect(DecoderCase(batch=2, length=length))
        subject = modules.unprobed(module, Options(settings=settings))
        subject.caller.spelling.widths = (32,)
        return subject.inspect(MhaCase(batch=2, length=length))


def ending(module, **how):
    inspection = inspected(module, **how)
    assert inspection.sites
    for rule in RULES:
        try:
            inspection.require(rule)
        except (Violation, Undecided) as found:
            return found
        except Discard:
            pytest.fail(f"{rule} judged nothing")
    return None


def facts(module, **how):
    return dict(layers_of(inspected(module, **how))[0].facts)


def by_hand(m, scores, bias):
    logits = scores * SCALE + bias
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def in_place(m, scores, bias):
    scores[..., :2] *= SCALE
    scores[..., 2:].mul_(SCALE)
    return scores.add_(bias).softmax(-1)


def divided_later(m, q, k, v, bias):
    logits = q @ k.mT * SCALE + bias
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def online(rescales):
    def mix(m, q, k, v, bias):
        top, total, heads = torch.full_like(q[..., :1], -math.inf), 0, 0
        for keys, values in zip(k.split(4, 2), v.split(4, 2), strict=True):
            logits = q @ keys.mT * SCALE
            before, top = top, torch.maximum(top, logits.amax(-1, keepdim=True))
            weights, fade = (logits - top).exp(), (before - top).exp() if rescales else 1
            total, heads = total * fade + weights.sum(-1, keepdim=True), heads * fade + weights @ values
        return heads / total + 0 * bias.sum()

    return mix


def broadcast(m, q, k, v, bias):
    weights = m.weigh((q[:, :, :, None] * k[:, :, None]).sum(-1), bias)
    return (weights[..., None] * v[:, :, None]).sum(-2)


def keys_first(m, q, k, v, bias):
    weights = (torch.einsum("bhsd,bhld->bhsl", k, q) * SCALE + bias.mT).softmax(-2)
    return (v.mT @ weights).mT


def fused_kernel(m, q, k, v, bias):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, bias.detach()[None].contiguous())


def differential(m, q, k, v, bias):
    weights = m.weigh(q @ k.mT, bias).unflatten(1, (2, 2))
    return F.pad((weights[:, :, 0] - m.share_of_second * weights[:, :, 1]) @ v[:, ::2], (0, WIDTH))


def with_sinks(gain=1):
    def weigh(m, scores, bias):
        sinks = (gain * m.sinks).view(-1, 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores * SCALE, sinks], -1).softmax(-1)[..., :-1]

    return layer(
        {"sinks": nn.Parameter(torch.zeros(HEADS)), "relative_bias": None}, weigh=weigh, bias=nothing
    )


def nothing(m, steps):
    return 0


def alibi(slopes):
    return layer(
        {"relative_bias": None}, bias=lambda m, at: -slopes.view(-1, 1, 1) * (at[:, None] - at).abs()
    )


def capped(cap, **attributes):
    return layer(attributes, weigh=lambda m, s, bias: (cap * (s * SCALE / cap).tanh() + bias).softmax(-1))


def turning(frequencies, gain=1, **attributes):
    def place(m, q, k, steps):
        return gain * turned(m.q_norm(q), steps, frequencies), gain * turned(m.k_norm(k), steps, frequencies)

    return layer(attributes, place=place)


def as_complex(m, q, k, steps):
    table = torch.polar(torch.ones(len(steps), 4), steps[:, None] * PLAIN)
    pairs = (torch.view_as_complex(x.unflatten(-1, (4, 2)).contiguous()) for x in (m.q_norm(q), m.k_norm(k)))
    return [torch.view_as_real(x * table).flatten(-2) for x in pairs]


def normed_over(*axes):
    def normed(x):
        return x / x.norm(dim=axes, keepdim=True)

    return lambda m, q, k, steps: (turned(normed(q), steps), turned(normed(k), steps))


def shifted_values(m, k, v):
    v = torch.cat([v[..., :4], F.pad(v[..., 4:], (0, 0, 1, -1))], -1)
    return Layer.share(m, k, v)


PLAIN, SLOPES = 1e4 ** -(torch.arange(4) / 4), 2.0 ** -torch.arange(2, 10, 2)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
STRETCHED, YARN_GAIN = PLAIN * torch.tensor([1, 0.625, 0.25, 0.25]), 0.1 * math.log(4) + 1
UNNORMED = {"q_norm": None, "k_norm": None}
TALKING = {"before": nn.Conv2d(HEADS, HEADS, 1), "after": nn.Conv2d(HEADS, HEADS, 1)}
RIGHT = {
    "by hand": layer(weigh=by_hand),
    "in place": layer(weigh=in_place),
    "through a log-sum-exp": layer(
        weigh=lambda m, s, b: (s * SCALE + b - (s * SCALE + b).logsumexp(-1, True)).exp()
    ),
    "divided later": layer(mix=divided_later),
    "online": layer(mix=online(rescales=True)),
    "broadcast": layer(mix=broadcast),
    "keys first": layer(mix=keys_first),
    "a fused kernel": layer(mix=fused_kernel),
    "differential": layer({"share_of_second": nn.Parameter(torch.tensor(0.5))}, mix=differential),
    "talking heads": layer(TALKING, weigh=lambda m, s, b: m.after((m.before(s * SCALE) + b).softmax(-1))),
    "a learnt temperature": layer(
        {"t": nn.Parameter(torch.full((HEADS, 1, 1), 3.0))}, weigh=lambda m, s, b: (s * m.t + b).softmax(-1)
    ),
    "a norm over all heads": layer(UNNORMED, place=normed_over(1, 3)),
    "a shift": layer(share=shifted_values),
    "sinks": with_sinks(),
    "ALiBi": alibi(SLOPES),
    "a cap": capped(5.0, softcap=5.0),
    "a complex table": layer({"rope_theta": 1e4}, place=as_complex),
    "turning backwards": turning(-PLAIN, rope_theta=1e4),
    "linear scaling": turning(PLAIN / 4, rope_theta=1e4, rope_scaling={"type": "linear", "factor": 4.0}),
    "YaRN": turning(STRETCHED, YARN_GAIN, rope_theta=1e4, rope_scaling=YARN),
    "in bfloat16": layer().bfloat16(),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_layer_breaks_no_law(name):
    assert ending(RIGHT[name]) is None


def swapped_at_the_call(m, q, k, v, bias):
    return Layer.mix(m, k, q, v, bias)


def unstable(m, scores, bias):
    weights = (scores * SCALE + bias).exp()
    return weights / weights.sum(-1, keepdim=True)


def without_norms(m, q, k, steps):
    return q, k


def scale_before_norm(m, q, k, steps):
    return Layer.place(m, q * SCALE, k, steps)


def queries_interleaved(m, x):
    return m.to_q(x).unflatten(-1, (WIDTH, HEADS)).permute(0, 3, 1, 2), *Layer.project(m, x)[1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(32), Layer()

    def forward(self, x):
        self.norm(x)
        return self.attention(x)


FAULTY = [
    (layer(mix=swapped_at_the_call), "changed places", "Layer.mix(m, k, q"),
    (layered.keys_as_values, "both the keys and the values", "v = k.repeat"),
    (layered.norm_discarded, "thrown away", "m.norm(x)"),
    (layer(split=lambda m, x: x.reshape(len(x), -1, x.size(1), WIDTH)), "reshape stands", "x.reshape"),
    (layer(join=lambda m, h: h.permute(0, 2, 3, 1).flatten(2)), "not joined in order", "h.permute"),
    (layer(weigh=lambda m, s, b: (s * SCALE + b).softmax(-2)), "over the queries", "softmax(-2)"),
    (layer(weigh=lambda m, s, b: (s * SCALE + b).softmax(-1).tril()), "after the softmax", "tril"),
    (layer(weigh=lambda m, s, b: (s * SCALE * b).softmax(-1)), "scaled by|not the softmax", "* b"),
    (layer(weigh=lambda m, s, b: ((s * SCALE).clamp(-9, 9) + b).softmax(-1)), "clamped", "clamp"),
    (layer(weigh=lambda m, s, b: (s / WIDTH + b).softmax(-1)), "by the head width", "/ WIDTH"),
    (layer(weigh=lambda m, s, b: (s * SCALE * 1.01 + b).softmax(-1)), "scaled by 0.357", "1.01"),
    (layer(UNNORMED, weigh=unstable, place=without_norms), "overflows", ".exp()"),
    (layer(place=scale_before_norm, weigh=lambda m, s, b: (s + b).softmax(-1)), "not scaled", "q * SCALE"),
    (layer(mix=lambda m, q, k, v, b: Layer.mix(m, q, k, v * SCALE, b)), "to the values", "v * SCALE"),
    (layer(place=lambda m, q, k, at: (turned(m.q_norm(q), at), m.k_norm(k))), "keys are not", ""),
    (
        layer(place=lambda m, q, k, at: (turned(m.q_norm(q), at + 1), turned(m.k_norm(k), at))),
        "different pos",
        "",
    ),
    (
        layer(share=lambda m, k, v: Layer.share(m, k, turned(v, torch.arange(v.size(2))))),
        "values are turned",
        "",
    ),
    (layer({"rope_theta": 1e4}, place=lambda m, q, k, at: (m.q_norm(q), m.k_norm(k))), "neither q nor k", ""),
    (
        layer(place=lambda m, q, k, at: Layer.place(m, q, q[:, :2], at)),
        "both the queries and the keys",
        "q[:, :2]",
    ),
    (
        layer(place=lambda m, q, k, at: (turned(m.q_norm(q), at), turned(m.q_norm(k), at))),
        "belongs to the q",
        "",
    ),
    (layer(weigh=lambda m, s, b: (s * SCALE + b).half().softmax(-1).float()), "through float16", ".half()"),
    (layer(weigh=lambda m, s, b: (s * SCALE + b).log_softmax(-1)), "No softmax", "log_softmax"),
    (layer(forward=lambda m, x: m.to_out(Layer.forward(m, x) - x)), "applied twice", "m.to_out("),
    (layer(project=queries_interleaved), "not split alike", ".permute("),
    (layer(UNNORMED, place=normed_over(1)), "along the heads", "x.norm(dim=axes"),
    (Block(), "thrown away", "self.norm(x)"),
    (layer(bias=nothing), "never applies", "self.relative_bias ="),
    (turning(PLAIN, rope_theta=5e5), "base 10000", ""),
    (turning(PLAIN / 4, YARN_GAIN, rope_theta=1e4, rope_scaling=YARN), "as linear scaling does", ""),
    (turning(STRETCHED, rope_theta=1e4, rope_scaling=YARN), "leaves out the factor 1.296", ""),
    (turning(PLAIN, rope_theta=1e4, rope_interleaved=True), "It pairs halves", ""),
    (capped(5.0, softcap=30.0), "cap of its attribute softcap", "tanh"),
    (with_sinks(gain=2), "sinks are changed", "torch.cat"),
    (alibi(-SLOPES), "favours distant keys", ""),
    (alibi(SLOPES.flip(0)), "not ALiBi's", ""),
]


@pytest.mark.parametrize(("module", "cause", "line"), FAULTY, ids=[cause for _, cause, _ in FAULTY])
def test_a_slip_is_named_and_placed(module, cause, line):
    found = ending(module)
    assert isinstance(found, Violation)
    assert re.search(cause, found.evidence["diagnosis"])
    places = (place.rpartition(":") for place in found.evidence["location"][:3])
    assert any(line in linecache.getline(file, int(number)) for file, _, number in places)


@pytest.mark.parametrize(
    "module",
    [
        layer(mix=online(rescales=False)),
        layer(mix=lambda m, q, k, v, b: q @ (k.softmax(-2).mT @ v) + 0 * b.sum()),
        layer(mix=lambda m, q, k, v, b: (q.relu() @ k.relu().mT + b) @ v),
    ],
)
def test_what_was_not_understood_is_undecided(module):
    assert isinstance(found := ending(module), Undecided) and "architecture=other" in str(found)


@pytest.mark.parametrize(
    ("module", "setting"),
    [
        (layer(UNNORMED, place=without_norms, share=lambda m, k, v: Layer.share(m, v, k)), "names=ignored"),
        (layered.norm_discarded, "unused=allowed"),
        (layered.gains_after_turning, "gains=after_turning"),
        (layered.offsets_scrambled, "pattern=any"),
        (layer(join=lambda m, h: h.permute(0, 2, 3, 1).flatten(2)), "joining=any"),
        (layer(weigh=lambda m, s, b: (s / WIDTH + b).softmax(-1)), "scale=0.125"),
        (turning(PLAIN, rope_theta=1e4, rope_interleaved=True), "pairing=halves"),
    ],
)
def test_a_finding_names_the_setting_that_overrides_it(module, setting):
    assert f"--set {setting}" in ending(module).evidence["diagnosis"]
    name, value = setting.split("=")
    assert ending(module, **{name: value}) is None


def test_the_report_says_what_each_layer_is():
    assert facts(RIGHT["YaRN"]) == {
        "heads": "4 on 2 KV heads, shared in blocks",
        "width": "8",
        "scale": "0.3536 = 1/√width, and a rotary factor of 1.296",
        "sees": "all 9 tokens tried",
        "positions": "rotary on 8 channels, halves, YaRN, base 10000, factor 4; a bias, learnt, by offset",
        "also": "a norm on queries and keys",
    }


class Model(nn.Module):
    def __init__(self, *layers, **config):
        super().__init__()
        self.embed, self.layers, self.head = nn.Embedding(11, 32), nn.Sequential(*layers), nn.Linear(32, 11)
        self.config = SimpleNamespace(**config)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def seeing(rule, **attributes):
    def weigh(m, scores, bias):
        steps = torch.arange(scores.size(-1))
        return (scores * SCALE + bias).masked_fill(~rule(steps[:, None] - steps), -math.inf).softmax(-1)

    return layer(attributes, weigh=weigh)


@pytest.mark.parametrize(
    ("rule", "attributes", "cause"),
    [
        (lambda back: back >= 0, {}, None),
        (lambda back: (back >= 0) & (back < 3), {"sliding_window": 3}, None),
        (lambda back: back >= -1, {}, "later keys"),
        (lambda back: back >= 0, {"sliding_window": 3}, "It ignores its attribute sliding_window"),
        (lambda back: (back >= 0) & (back < 5), {"sliding_window": 3}, "Its window is not that of"),
    ],
)
def test_each_layer_of_a_decoder_sees_what_it_declares(rule, attributes, cause):
    found = ending(Model(seeing(lambda back: back >= 0), seeing(rule, **attributes)))
    assert (
        found is None if cause is None else cause in found.evidence["diagnosis"] and "layers.1," in str(found)
    )


def test_layers_with_one_fault_are_one_finding():
    wrong = [seeing(lambda back: back >= -1) for _ in range(2)]
    assert str(ending(Model(wrong[0], seeing(lambda back: back >= 0), wrong[1]))).startswith(
        "in layers.{0,2}, "
    )
    assert folded(f"h.{at}.attn" for at in range(12)) == "h.{0..11}.attn"


def growing(follows):
    """Dynamic NTK over a context of 16."""

    def place(m, q, k, steps):
        base = 1e4 * (2 * max(len(steps) * follows, 16) / 16 - 1) ** (WIDTH / (WIDTH - 2))
        return [turned(x, steps, base ** -(torch.arange(4) / 4)) for x in (m.q_norm(q), m.k_norm(k))]

    attention = seeing(lambda back: back >= 0, rope_theta=1e4, max_position_embeddings=16)
    type(attention).place, attention.rope_scaling = place, {"type": "dynamic", "factor": 2.0}
    return Model(attention)


@pytest.mark.parametrize(("follows", "status"), [(True, "pass"), (False, "fail")])
def test_a_scheme_that_follows_the_length_is_judged_past_the_context(follows, status):
    assert check_clause(growing(follows), "site.positions", effort="quick").status == status


class Unseen(torch.autograd.Function):
    """Writes where torch cannot see, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, q, k, v):
        heads = torch.empty_like(q)
        heads.numpy()[...] = v.numpy().cumsum(2)
        return heads


def test_attention_that_cannot_be_seen_is_not_taken_for_right():
    hidden = layer({"relative_bias": None}, bias=nothing, mix=lambda m, q, k, v, b: Unseen.apply(q, k, v))
    check = check_clause(Model(hidden).requires_grad_(False), "site.judged", effort="quick")
    assert check.status == "inconclusive" and check.needed


def test_a_block_in_which_something_else_mixes_tokens_is_not_taken_for_right():
    check = check_clause(layer(prepare=lambda m, x: m.norm(x).cumsum(1)), "site.judged", effort="quick")
    assert check.status == "inconclusive" and "cumsum" in check.detail


def test_a_detached_tensor_fails_where_no_formula_gives_the_gradients():
    module = layer(share=lambda m, k, v: Layer.share(m, k.detach(), v))
    assert check_clause(module, "mha.backward", effort="quick").status == "fail"


def test_a_bias_that_is_scaled_with_the_scores_fails():
    def forward(m, x, attn_bias=None):
        m.given = 0 if attn_bias is None else attn_bias
        return Layer.forward(m, x)

    module = layer(forward=forward, weigh=lambda m, s, b: ((s + m.given) * SCALE + b).softmax(-1))
    assert check_clause(module, "site.bias", effort="quick").status == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "verdict"), [(None, "conforms"), (1.0, "violates")])
def test_flex_attention_is_a_site(scale, verdict):
    from torch.nn.attention.flex_attention import flex_attention

    def mix(m, q, k, v, bias):
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s - 2.0 ** (-2 * h - 2) * (i - j).abs(), scale=scale
        )

    module = layer({"relative_bias": None}, bias=nothing, mix=mix)
    with torch.no_grad():
        module(torch.zeros(1, 2, 32))  # probing would have made such a call, which loads the compiler
    assert ("violates" if ending(module) else "conforms") == verdict


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RIGHT if name != "a fused kernel"])
def test_a_right_layer_conforms(name):
    report = audit(RIGHT[name], effort="quick")
    assert report.verdict == "conforms", [check.detail for check in (*report.failures, *report.undecided)]
