"""What a layer promises about rotary positions, in each spelling, and where it must promise nothing."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Source
from attnspec.infer.rotary import schemes
from attnspec.infer.rotary.declared import promise_to_turn, promised_pairing, promised_width, promises

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
RAMP = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PLAIN, LLAMA3 = schemes.plain(100, 8), schemes.llama3(100, 8, 8, 64, 4, 1)
MIXED = {"rope_theta": 100.0, "layer_types": ["sliding_attention", "full_attention"]}


def module(name="Attention", forward=lambda self, x, freqs_cis: x, **attributes):
    made = type(name, (nn.Module,), {"forward": forward})()
    for attribute, value in attributes.items():
        setattr(made, attribute, value)
    return made


def rope(name="RotaryEmbedding", **attributes):
    return module(name, **attributes)


def read(root, path="", positions=16, **settings):
    return promises(root, path, 8, 8, positions, settings)


def allows(found, frequencies, gain=1.0):
    return any(torch.allclose(p.frequencies, frequencies) and math.isclose(p.gain, gain) for p in found)


@dataclass(slots=True)
class Slotted:
    rope_base: int = 100


SPELLINGS = {
    "attribute": (module(rope_theta=100.0), PLAIN),
    "dict": (module(cfg={"rope_base": 100}), PLAIN),
    "slots": (module(config=Slotted()), PLAIN),
    "namespace": (module(args=SimpleNamespace(rope_theta=100, rope_scaling=None)), PLAIN),
    "part": (module(pos_embeddings=rope(base=100, dim=8)), PLAIN),
    "beside rotary fields": (module(theta=100, rotary_dim=8), PLAIN),
    "transformers 4": (module(rope_theta=100, rope_scaling={"type": "linear", "factor": 4}), PLAIN / 4),
    "transformers 5": (
        module(config={"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 100}}),
        PLAIN / 4,
    ),
    "litgpt": (module(config={"rope_base": 100, "rope_adjustments": {"factor": 4}}), PLAIN / 4),
    "condensed": (module(config={"rope_base": 100, "rope_condense_ratio": 4}), PLAIN / 4),
    "named part": (module(rope=rope("LinearScalingRotary", base=100, scaling_factor=4)), PLAIN / 4),
    "gpt-fast": (module(rope_base=100, rope_scaling=RAMP | {"original_max_position_embeddings": 64}), LLAMA3),
    "torchtune": (
        module(rope=rope("ScaledRoPE", base=100, scale_factor=8, low_freq_factor=1, old_context_len=64)),
        LLAMA3,
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_has_one_reading(name):
    layer, frequencies = SPELLINGS[name]
    assert len(found := read(layer)) == 1
    assert allows(found, frequencies)
    assert promise_to_turn(layer, "")


def test_attributes_of_the_class_are_read_and_quoted():
    class Attention(nn.Module):
        rope_theta = 10000.0
        rope_scaling = YARN | {"attention_factor": 1.0}

    found = read(Attention())
    assert allows(found, schemes.yarn(10000, 8, 8, 64, 32, 1, truncate=True))
    assert not allows(found, schemes.plain(10000, 8))
    assert {(one.gain, one.words) for one in found} == {(1.0, "YaRN, base 10000, factor 8")}
    assert "rope_theta = 10000.0" in found[0].reason.text
    assert "'yarn'" in found[0].reason.text


def test_a_named_yarn_has_its_gain():
    assert {one.gain for one in read(module(rope_theta=100, rope_scaling=YARN))} == {1 + math.log(8) / 10}


def test_the_yarn_of_reference_code():
    part = rope(base=100, initial_context_length=64, scaling_factor=8.0, ntk_alpha=1.0, ntk_beta=4.0)
    ramp = schemes.yarn(100, 8, 8, 64, 4, 1, truncate=False)
    assert allows(read(module(rope=part)), ramp, schemes.yarn_gain(8))
    args = {"rope_theta": 100, "rope_factor": 8, "original_seq_len": 64, "beta_fast": 32, "mscale": 1.0}
    longer, same = (read(module(args=args | {"max_seq_len": length})) for length in (512, 64))
    assert allows(longer, schemes.yarn(100, 8, 8, 64, 32, 1, truncate=True))
    assert allows(same, PLAIN)
    assert not allows(longer, PLAIN)


def test_use_scaled_rope():
    scaled, unscaled = (
        read(module(params={"rope_theta": 5e5, "use_scaled_rope": on})) for on in (True, False)
    )
    assert allows(scaled, schemes.llama3(5e5, 8, 8, 8192, 4, 1))
    assert not allows(scaled, schemes.plain(5e5, 8))
    assert allows(unscaled, schemes.plain(5e5, 8))


SILENT = {
    "nothing": module(),
    "a bare name": module(base=100, factor=2),
    "an unknown type": module(rope_theta=100, rope_scaling={"type": "spiral", "factor": 2}),
    "an unknown key": module(rope_theta=100, rope_scaling=YARN | {"warp": 2}),
    "an unknown table": module(config={"rope_theta": 100, "rope_extension": {"by": 2}}),
    "an unknown setting": module(config={"rope_theta": 100, "rope_ratio": 50}),
    "a factor of no scheme": module(rope=rope(base=100, scaling_factor=2.0)),
    "a missing number": module(rope_theta=100, rope_scaling={"type": "yarn", "factor": 2}),
    "numbers in the code": module(rope=rope("Llama3RoPE", base=100)),
    "an odd width, scaled": module(rope_theta=100, rotary_dim=7, rope_scaling=YARN),
    "xpos": module(rope=rope(base=100, scale_base=512)),
    "learned": module(rope=rope(base=100, freqs=nn.Parameter(torch.ones(4)))),
    "a grid": module(rope=rope("RoPE2D", base=100)),
    "factors in a tensor": module(rope=rope(base=100, factor=2, long_factor=torch.ones(4))),
}


@pytest.mark.parametrize("name", SILENT)
def test_no_frequencies_are_promised(name):
    assert read(SILENT[name]) == []


def test_the_nearest_wins_and_siblings_are_not_read():
    model = module("Model", a=module(rope_theta=100), b=module(), c=module(rope=rope(base=7)), rope_theta=500)
    assert [[one.words for one in read(model, path)] for path in "ab"] == [
        ["plain, base 100"],
        ["plain, base 500"],
    ]
    del model.rope_theta
    assert read(model, "b") == []
    assert promise_to_turn(model, "b") is None


def test_a_tower_with_its_own_config_is_not_held_to_the_model():
    model = module("Model", config=Slotted(), tower=module(config=SimpleNamespace(patch=4)))
    assert read(model, "tower") == []


def test_local_and_global_bases():
    config = MIXED | {"rope_local_base_freq": 10.0}
    tables = {"sliding_attention": {"rope_theta": 10.0}, "full_attention": {"rope_theta": 100.0}}
    for spelling in (config, {"layer_types": MIXED["layer_types"], "rope_parameters": tables}):
        words = [[one.words for one in read(module(config=spelling, layer_idx=i))] for i in (0, 1)]
        assert words == [["plain, base 10"], ["plain, base 100"]]


def test_the_user_overrides():
    layer = module(rope_theta=7, rope_scaling={"type": "linear", "factor": 4})
    assert allows(found := read(layer, rotary_base="100"), PLAIN / 4)
    assert found[0].reason.source is Source.USER
    assert allows(read(layer, rotary_base="100", rotary_scaling="none"), PLAIN)


@pytest.mark.parametrize(
    "setting", [{"rotary_base": "ten"}, {"rotary_base": "1"}, {"rotary_scaling": "yarn"}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(AuditError, match=next(iter(setting))):
        read(SILENT["an unknown setting"], **setting)


EXEMPT = {
    "switch": module(rope=rope(), use_rope=False),
    "alibi": module(config={"rope_theta": 100, "alibi": True}),
    "absolute": module(config={"rope_theta": 100, "position_embedding_type": "absolute"}),
    "listed": module(config={"rope_theta": 100, "no_rope_layers": [1, 0]}, layer_idx=1),
    "interval": module(config={"rope_theta": 100, "nope_layer_interval": 4}),
    "global": module(config=MIXED, layer_idx=1),
    "no part": module(rope_theta=100, rotary_emb=None),
    "no channels": module(config={"rope_theta": 100, "rotary_pct": 0.0}),
    "cross": module("CrossAttention", rope_theta=100),
    "optional table": module(forward=lambda self, x, freqs_cis=None: x, rope_theta=100),
}


@pytest.mark.parametrize("name", EXEMPT)
def test_an_exempt_layer_need_not_turn(name):
    assert promise_to_turn(EXEMPT[name], "") is None


def test_the_layers_beside_exempt_ones_must_turn():
    assert promise_to_turn(module(config=MIXED, layer_idx=0), "")
    listed = {"rope_theta": 100, "no_rope_layers": [1, 0], "no_rope_layer_interval": 2}
    assert promise_to_turn(module(config=listed, layer_idx=0), "")


def test_the_part_of_a_model_binds_the_layers_that_it_can_reach():
    model = module("Model", rotary_emb=rope(), text=module(), pool=module(forward=lambda self, x: x))
    assert "rotary_emb" in promise_to_turn(model, "text").text
    assert promise_to_turn(model, "pool") is None


@pytest.mark.parametrize(
    ("attributes", "width"),
    [
        ({"rotary_dim": 4}, 4),
        ({"config": {"rotary_pct": 0.25}}, 4),
        ({"config": {"rope_parameters": {"partial_rotary_factor": 0.5}}}, 8),
        ({"rotary_dim": 4, "rope_dim": 8}, None),
        ({"rotary_dim": 32}, None),
        ({"rope_theta": 100}, None),
    ],
)
def test_width(attributes, width):
    assert (promised_width(module(**attributes), "", 16) or [None])[0] == width


def test_an_odd_width_stays_in_the_exponent():
    assert allows(read(module(rope_theta=100, rotary_dim=7)), 100 ** (-torch.arange(4).double() * 2 / 7))


@pytest.mark.parametrize(
    ("attributes", "pairing"),
    [
        ({"rope": rope(interleaved=True)}, "neighbours"),
        ({"rope": rope(is_neox_style=True)}, "halves"),
        ({"config": {"rope_interleave": False}}, "halves"),
        ({"config": {"rope_interleave": True}}, None),
        ({"interleaved": True}, None),
    ],
)
def test_pairing(attributes, pairing):
    assert (promised_pairing(module(**attributes), "") or [None])[0] == pairing


LONG = {"original_max_position_embeddings": 32, "short_factor": [1, 1, 2, 2], "long_factor": [1, 3, 5, 8]}
TABLES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    YARN,
    YARN | {"truncate": False, "beta_fast": 4.0, "beta_slow": 0.5},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    YARN | {"attention_factor": 1.5},
    RAMP | {"rope_type": "llama3", "original_max_position_embeddings": 64},
    LONG | {"rope_type": "longrope"},
    LONG | {"rope_type": "longrope", "factor": 4.0, "attention_factor": 1.25},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]


@pytest.mark.slow
@pytest.mark.parametrize("positions", [32, 33, 300])
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table["rope_type"])
def test_transformers_keeps_the_one_promise_that_is_read(table, positions):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=8, max_position_embeddings=128, rope_parameters=table | {"rope_theta": 100.0}
    )
    model = transformers.LlamaModel(config)
    model.rotary_emb(torch.zeros(1), torch.arange(positions)[None])
    frequencies = model.rotary_emb.inv_freq[model.rotary_emb.inv_freq > 0].double()
    found = promises(model, "layers.0.self_attn", 2 * len(frequencies), 8, positions, {})
    assert len(found) == 1
    assert allows(found, frequencies, model.rotary_emb.attention_scaling)
    assert promise_to_turn(model, "layers.0.self_attn")
