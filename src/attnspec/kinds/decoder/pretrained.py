"""Builds the model behind an `hf:` target: with its real weights, or tiny and from its config alone."""

import contextlib
import math
from typing import Any

import torch
from torch import nn

from attnspec.core.errors import AuditError
from attnspec.core.options import Options, require_one_of

HEAD_WIDTH, VOCABULARY, WINDOW, MOST_PARAMETERS = 16, 127, 6, 50_000_000
HEADS = (
    "num_attention_heads",
    "n_head",
    "n_heads",
    "num_heads",
    "attention_heads",
    "decoder_attention_heads",
)
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads")
WIDTHS = ("hidden_size", "n_embd", "n_embed", "d_model", "word_embed_proj_dim", "embedding_size")
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
CEILINGS = {
    "intermediate_size intermediate_size_mlp n_inner ffn_dim decoder_ffn_dim ffn_hidden_size dff": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 24,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok moe_k n_group": 2,
    "topk_group first_k_dense_replace": 1,
    "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size": WINDOW,
    "head_dim v_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank": HEAD_WIDTH,
    "linear_key_head_dim linear_value_head_dim": HEAD_WIDTH,
    "rotary_dim qk_rope_head_dim": HEAD_WIDTH // 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "vocab_size": VOCABULARY,
}


def build(name: str, options: Options, *, real: bool) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise AuditError("An hf: target needs transformers. Run `pip install transformers`.") from None
    require_one_of("remote_code", remote := options.settings.get("remote_code", "false"), ("false", "true"))
    trust, factory = {"trust_remote_code": remote == "true"}, transformers.AutoModelForCausalLM
    torch.default_generator.manual_seed(options.seed % 2**63)
    model: nn.Module
    whole = None
    try:
        whole = transformers.AutoConfig.from_pretrained(name, **trust)
        if whole.is_encoder_decoder and not options.kind and has_a_causal_model(whole):
            raise AuditError(
                f"hf:{name} seems to be an encoder-decoder. To audit its decoder alone, pass --as decoder."
            )
        if real:
            model = factory.from_pretrained(name, **trust)
            return model
        config = whole.get_text_config(decoder=True)
        config = type(config).from_dict(shrunk(config.to_dict()))
        with torch.device("meta"):
            size = sum(weight.numel() for weight in factory.from_config(config, **trust).parameters())
        if size > MOST_PARAMETERS:
            raise ValueError(f"its config keeps {size:,} parameters when shrunk")
        model = factory.from_config(config, dtype=torch.float32, **trust)
    except AuditError:
        raise
    except Exception as error:
        if whole is not None and not has_a_causal_model(whole):
            family = "an encoder-decoder" if whole.is_encoder_decoder else "a model of another family"
            raise AuditError(
                f"hf:{name} seems to be {family}: transformers has no causal language model of the type "
                f"{whole.model_type}. Audit one of its attention modules instead."
            ) from None
        step = "Check the name" if real else "Check the name, or try --set weights=real"
        if "trust_remote_code" in str(error):
            step = "If you trust the code that it brings, pass --set remote_code=true"
        cause = next(iter(str(error).strip().splitlines()), "").rstrip(".")
        raise AuditError(f"Cannot build hf:{name}: {type(error).__name__}: {cause}. {step}.") from None
    return model


def has_a_causal_model(config: Any) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    parts = (config, config.get_text_config(decoder=True))
    brings_one = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return brings_one or any(type(part) in MODEL_FOR_CAUSAL_LM_MAPPING for part in parts)


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    """Small sizes that keep grouped heads, experts, each type of layer, and a window to cross."""

    def sizes(*names: str) -> dict[str, int]:
        return {name: config[name] for name in names if type(config.get(name)) is int and config[name] > 0}

    tiny = {name: value for name, value in config.items() if name not in ("quantization_config", "dtype")}
    for names, ceiling in CEILINGS.items():
        tiny |= {name: min(size, ceiling) for name, size in sizes(*names.split()).items()}
    heads, width = max(sizes(*HEADS).values(), default=4), max(sizes(*WIDTHS).values(), default=1)
    tiny |= dict.fromkeys(sizes(*HEADS), 4)
    tiny |= {name: 4 if size == heads else min(size, 2) for name, size in sizes(*KV_HEADS).items()}
    tiny |= {name: math.ceil(4 * size / width) * HEAD_WIDTH for name, size in sizes(*WIDTHS).items()}
    if "qk_rope_head_dim" in config:  # latent attention derives these
        tiny |= dict.fromkeys(sizes("head_dim"), tiny["qk_rope_head_dim"])
        tiny |= dict.fromkeys(sizes("qk_head_dim"), tiny["qk_rope_head_dim"] + tiny["qk_nope_head_dim"])
    for name, token in config.items():
        if name.endswith(("_token_id", "_token_index")) and type(token) is int and token >= VOCABULARY:
            tiny[name] = VOCABULARY - 1
    return tiny | fewer_layers(config, max(sizes(*DEPTHS).values(), default=2))


def fewer_layers(config: dict[str, Any], depth: int) -> dict[str, Any]:
    """Keep two layers, and the first of each other type."""
    per_layer = {n: v for n, v in config.items() if isinstance(v, list) and len(v) == depth and "layer" in n}
    types = [repr([values[layer] for values in per_layer.values()]) for layer in range(depth)]
    kept = sorted({*range(min(depth, 2)), *map(types.index, types)})
    changes: dict[str, Any] = {name: len(kept) for name in DEPTHS if config.get(name) == depth}
    changes |= {name: [values[layer] for layer in kept] for name, values in per_layer.items()}
    with contextlib.suppress(KeyError):  # GPT-Neo spells its layers out a second time
        changes["attention_types"] = [[changes["attention_layers"], 1]]
    return changes
