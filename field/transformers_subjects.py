"""Tiny transformers models, built from configs so that nothing is downloaded."""

from typing import Any

import transformers

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama() -> Any:
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, vocab_size=64)
    return transformers.LlamaForCausalLM(config)


def siglip() -> Any:
    return transformers.SiglipModel(transformers.SiglipConfig(text_config=SIZES, vision_config=SIZES))
