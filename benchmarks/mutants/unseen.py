"""The subjects that are kept out of sight until the last run, to measure the auditor on what it never met."""

import torch

from benchmarks.mutants.subject import (
    BATCH,
    HEAD_WIDTH,
    HEADS,
    LENGTH,
    WIDTH,
    Subject,
    language_model,
    layer,
    tokens,
)


def wan_call():
    frequencies = 10_000.0 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    angles = torch.outer(torch.arange(LENGTH), frequencies).repeat_interleave(2, dim=-1)[None, :, None]
    return {"hidden_states": tokens(), "rotary_emb": (angles.cos(), angles.sin())}


def wan_attention():
    from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor

    return WanAttention(WIDTH, heads=HEADS, dim_head=HEAD_WIDTH, processor=WanAttnProcessor())


SUBJECTS = [
    language_model(
        "phi3",
        num_key_value_heads=2,
        intermediate_size=48,
        max_position_embeddings=256,
        original_max_position_embeddings=64,
        sliding_window=5,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 10_000.0,
            "short_factor": [1 + i / 8 for i in range(HEAD_WIDTH // 2)],
            "long_factor": [1 + i / 2 for i in range(HEAD_WIDTH // 2)],
        },
    ),
    language_model("gptj", n_positions=256, rotary_dim=8),
    language_model("mpt", max_seq_len=256),
    language_model("olmo2", num_key_value_heads=2, intermediate_size=48, max_position_embeddings=256),
    layer(
        "timm_attention2d",
        "timm.layers:Attention2d",
        lambda: (torch.randn(BATCH, WIDTH, 2, 5),),
        dim=WIDTH,
        num_heads=HEADS,
    ),
    Subject("diffusers_wan", "diffusers", wan_attention, wan_call, needs_example=True),
    layer(
        "open_clip_text",
        "open_clip.transformer:ModernTextAttention",
        dim=WIDTH,
        heads=HEADS,
        gated=True,
    ),
    layer(
        "vit_pytorch_qk_norm",
        "vit_pytorch.simple_vit_with_qk_norm:Attention",
        dim=WIDTH,
        heads=HEADS,
        dim_head=HEAD_WIDTH,
    ),
]
