"""`hf:` targets, built from configs on disk."""

import json

import pytest

from attnspec import AuditError, audit
from attnspec.loading.targets import load, parse
from support import bound, check_clause

transformers = pytest.importorskip("transformers")


def saved(folder, architecture, **changes):
    transformers.AutoConfig.for_model(architecture, **changes).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "gemma2"])
def test_an_architecture_conforms(architecture, tmp_path):
    report = audit(load(saved(tmp_path, architecture)), effort="quick")
    assert report.verdict == "conforms"
    passed = {check.clause for check in report.checks if check.status == "pass"}
    assert passed >= {"decoder.padding", "decoder.cache", "decoder.loss", "decoder.ignored"}


def test_shrinking_keeps_grouped_heads_each_type_of_layer_and_a_window_to_cross(tmp_path):
    config = bound(load(saved(tmp_path, "gemma3_text"))).module.config
    assert config.num_attention_heads > config.num_key_value_heads > 1
    assert set(config.layer_types) == {"sliding_attention", "full_attention"}
    assert config.sliding_window < 16


def test_two_configs_are_compared_on_the_same_weights(tmp_path):
    original = saved(tmp_path / "original", "llama")
    port = saved(
        tmp_path / "port", "llama", rope_parameters={"rope_type": "default", "rope_theta": 500_000.0}
    )
    assert check_clause(load(original), "decoder.against", against=original, effort="quick").status == "pass"
    assert "rotary_emb" in check_clause(load(port), "decoder.against", against=original).diagnosis


def test_real_weights_are_loaded_and_left_alone(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11, n_positions=16)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    audited = bound(load(f"hf:{tmp_path}"), settings={"weights": "real"}).module
    assert audited.lm_head.weight.equal(model.lm_head.weight)


def test_remote_code_runs_only_when_asked(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(ran)!r}, 'w').close()\n")
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(AuditError, match="remote_code=true"):
        bound(load(f"hf:{tmp_path}"))
    assert not ran.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "family"),
    [("bert", "bidirectional"), ("t5", "encoder-decoder"), ("bart", "encoder-decoder")],
)
def test_another_family_is_named_and_not_judged(architecture, family, tmp_path):
    with pytest.raises(AuditError, match=family):
        bound(load(saved(tmp_path, architecture)))


def test_a_target_without_a_model_is_refused(tmp_path):
    with pytest.raises(AuditError, match="name or folder"):
        parse("hf:")
    with pytest.raises(AuditError, match="Cannot build"):
        bound(load(f"hf:{tmp_path}"))
