"""The subjects that the auditor is developed against."""

import torch

from benchmarks.mutants.subject import (
    HEAD_WIDTH,
    HEADS,
    LENGTH,
    WIDTH,
    imported,
    language_model,
    layer,
    tokens,
)

GROUPED = {"num_key_value_heads": 2, "head_dim": HEAD_WIDTH, "intermediate_size": 48}
STRETCHED = {"rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": 64}


def eva_call():
    table = imported("timm.layers:RotaryEmbeddingCat")(HEAD_WIDTH, in_pixels=False).get_embed([2, 6])
    return {"x": tokens(1 + 2 * 6), "rope": table}


def flux_call():
    tables = imported("diffusers.models.embeddings:get_1d_rotary_pos_embed")
    rotary = tables(HEAD_WIDTH, torch.arange(5 + LENGTH), use_real=True, repeat_interleave_real=True)
    return {"hidden_states": tokens(), "encoder_hidden_states": tokens(5), "image_rotary_emb": rotary}


SUBJECTS = [
    language_model("gpt2", n_positions=256),
    language_model(
        "llama",
        **GROUPED,
        max_position_embeddings=256,
        rope_parameters={"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
    ),
    language_model("gpt_neox", intermediate_size=48, max_position_embeddings=256),
    language_model("bloom"),
    language_model(
        "gemma2",
        **GROUPED,
        max_position_embeddings=256,
        sliding_window=5,
        query_pre_attn_scalar=24,
        attn_logit_softcapping=5.0,
    ),
    language_model("qwen3", **GROUPED, max_position_embeddings=256),
    language_model(
        "gpt_oss",
        **GROUPED,
        max_position_embeddings=256,
        sliding_window=5,
        num_local_experts=2,
        num_experts_per_tok=2,
        rope_parameters={"rope_type": "yarn", "truncate": False, **STRETCHED},
    ),
    language_model(
        "deepseek_v3",
        num_key_value_heads=HEADS,
        intermediate_size=48,
        max_position_embeddings=256,
        first_k_dense_replace=2,
        q_lora_rank=28,
        kv_lora_rank=20,
        qk_rope_head_dim=8,
        qk_nope_head_dim=HEAD_WIDTH,
        v_head_dim=12,
        rope_parameters={"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **STRETCHED},
    ),
    layer(
        "timm_vit",
        "timm.layers:Attention",
        dim=WIDTH,
        num_heads=HEADS,
        qkv_bias=True,
        qk_norm=True,
        norm_layer=torch.nn.LayerNorm,
    ),
    layer(
        "timm_swin",
        "timm.models.swin_transformer:WindowAttention",
        lambda: (tokens(3 * 3),),
        dim=WIDTH,
        num_heads=HEADS,
        window_size=3,
    ),
    layer("timm_eva", "timm.models.eva:EvaAttention", eva_call, dim=WIDTH, num_heads=HEADS, scale_norm=False),
    layer(
        "diffusers_unet",
        "diffusers.models.attention_processor:Attention",
        lambda: (torch.randn(3, WIDTH, 2, 5),),
        query_dim=WIDTH,
        heads=HEADS,
        dim_head=HEAD_WIDTH,
        norm_num_groups=8,
        residual_connection=True,
        bias=True,
    ),
    layer(
        "diffusers_flux",
        "diffusers.models.transformers.transformer_flux:FluxAttention",
        flux_call,
        query_dim=WIDTH,
        heads=HEADS,
        dim_head=HEAD_WIDTH,
        added_kv_proj_dim=WIDTH,
    ),
    layer("open_clip", "open_clip.transformer:Attention", dim=WIDTH, num_heads=HEADS, scaled_cosine=True),
    layer("vit_pytorch", "vit_pytorch.vit:Attention", dim=WIDTH, heads=HEADS, dim_head=HEAD_WIDTH),
    layer(
        "x_transformers",
        "x_transformers:Attention",
        dim=WIDTH,
        heads=HEADS,
        dim_head=HEAD_WIDTH,
        kv_heads=2,
        causal=True,
    ),
]
