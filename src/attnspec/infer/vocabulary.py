"""The names that people give to things. Each kind says which of these concepts its roles are."""

import re
from itertools import pairwise

NAMES = {
    # Tensors
    "q": "q query queries xq query_states",
    "k": "k key keys xk key_states",
    "v": "v value values xv value_states",
    "key_input": "k_in key_input x_k",
    "value_input": "v_in value_input x_v",
    "context": "context ctx memory mem kv x_kv kv_input encoder_hidden_states key_value_states "
    "encoder_output encoder_out enc_out enc_output source xa y",
    "tokens": "tokens input_ids idx ids token_ids",
    "targets": "targets target labels y target_ids",
    # What hides keys
    "mask": "mask attn_mask attention_mask att_mask keep keep_mask bool_mask allowed visible",
    "block_mask": "src_mask tgt_mask self_attn_mask additive_mask attn_bias",
    "bias": "bias attn_bias attention_bias additive_mask score_bias position_bias pos_bias",
    "padding": "key_padding_mask padding_mask key_mask kv_mask pad_mask kv_padding_mask",
    "block_padding": "src_key_padding_mask tgt_key_padding_mask",
    "token_mask": "attention_mask attn_mask mask token_mask input_mask keep keep_mask valid valid_mask real "
    "is_pad padding",
    "causal": "causal is_causal use_causal_mask tgt_is_causal",
    "causal_mask": "causal_mask",
    "offset": "offset causal_offset q_offset query_offset past_len past_length",
    "window": "window window_size sliding_window sliding_window_size local_window_size local_window "
    "attention_window window_len win",
    "window_left": "window_left left_window window_size_left left_window_size",
    "window_right": "window_right right_window window_size_right right_window_size",
    "documents": "document_ids doc_ids doc_id documents docs segment_ids segments seq_ids sequence_ids "
    "sequence_id",
    # Lengths
    "key_lengths": "key_lengths key_lens kv_lengths kv_lens kv_len k_lens k_lengths kv_seqlens seqlens_k "
    "seqused_k cache_seqlens key_value_seq_lengths kv_seq_lens context_lens valid_lens lengths seq_lens "
    "seqlens seq_lengths nonpad_kv_seqlen",
    "query_lengths": "query_lengths query_lens q_lengths q_lens seqlens_q seqused_q query_seq_lengths",
    "query_starts": "cu_seqlens_q cu_seq_lens_q cu_seq_q cu_q cu_seqlens",
    "key_starts": "cu_seqlens_k cu_seqlens_kv cu_seq_lens_k cu_seq_k cu_k",
    "longest_query": "max_seqlen_q max_length_q max_q max_seqlen",
    "longest_key": "max_seqlen_k max_seqlen_kv max_length_k max_k",
    "context_length": "max_position_embeddings original_max_position_embeddings n_positions max_seq_len "
    "context_length",
    "block_length": "block_size n_ctx max_seq_length",
    # Scores
    "scale": "scale softmax_scale sm_scale scaling qk_scale scale_factor attn_scale",
    "held_scale": "temperature scale_attn",
    "softcap": "softcap soft_cap logit_cap logits_soft_cap logit_softcap attn_logit_softcapping",
    "sinks": "sinks sink s_aux learnable_sink sink_logits attention_sinks attention_sink attn_sinks "
    "attn_sink sink_bias",
    # Heads
    "gqa": "enable_gqa",
    "heads": "num_heads n_heads n_head nheads nhead heads q_num_heads num_attention_heads num_head "
    "head_count num_q_heads n_q_heads",
    "held_heads": "h",
    "kv_heads": "num_kv_heads n_kv_heads kv_heads kv_num_heads",
    "head_width": "d_k dk head_dim d_head dim_head head_size size_per_head attention_head_size",
    # Positions and caches
    "positions": "positions position_ids pos pos_ids input_pos token_positions",
    "start": "start_pos start offset past_length past_len pos_offset position_offset cache_pos cache_len",
    "cos": "cos freqs_cos rope_cos",
    "sin": "sin freqs_sin rope_sin",
    "rotary_table": "freqs_cis freqs_complex position_embeddings freqs rope rotary_emb rotary_pos_emb "
    "cos_sin rope_cache",
    "rotary_base": "rope_theta rope_base rotary_base rotary_emb_base theta base",
    "rotary_width": "rotary_dim rotary_ndims rope_dim rot_dim",
    "cache": "cache past_key_values past_key_value kv_cache caches kv_caches past past_kv past_kvs kv kvs "
    "cache_params layer_past past_states state states",
    "use_cache": "use_cache return_cache use_kv_cache return_kv return_state incremental",
    "cache_switch": "return_intermediates return_present return_past return_kv_cache return_past_kv",
    "cache_positions": "cache_position cache_positions",
    "count_word": "pos position offset index idx step len length t",
    # Training
    "dropout": "dropout dropout_p p dropout_rate dropout_prob attn_dropout attention_dropout p_drop",
    "training": "training train is_training",
    "seed": "seed dropout_seed philox_seed",
    "ignore_index": "ignore_index",
    "pad_id": "pad_token_id pad_id pad_idx pad_index pad_token padding_idx pad",
    "label_smoothing": "label_smoothing",
    # What is returned
    "weights": "return_weights need_weights return_attn return_attention output_attentions return_probs "
    "return_attn_weights return_attention_weights",
    "lse": "return_lse return_softmax_lse return_logsumexp return_attn_probs return_residual",
    # Contrastive losses
    "temperature": "temperature temp tau t logit_scale scale",
    "log_temperature": "log_temperature log_temp log_t logt log_tau t_prime tprime temperature_log "
    "log_logit_scale logit_scale_log log_scale",
    "chunk_size": "chunk chunk_size chunksize block block_size blocksize tile tile_size tilesize chunks "
    "num_chunks n_chunks",
    "normalise": "normalize normalise l2_normalize l2_normalise l2_norm do_normalize normalize_features "
    "normalize_embeddings normalize_inputs",
    "tower_word": "img image txt text vision zimg ztxt",
    "loss_word": "loss criterion contrastive nce infonce xent ntxent siglip",
    "logit_bias": "bias b logit_bias",
    "rank": "rank _rank global_rank world_rank local_rank",
    "world_size": "world_size _world_size worldsize world num_ranks n_ranks num_replicas",
    # Whole models
    "images": "pixel_values pixels image images img imgs",
    "source_tokens": "src source src_tokens src_ids src_seq source_ids encoder_input enc_input enc_inputs",
    "decoder_tokens": "decoder_input_ids decoder_input dec_input dec_inputs tgt trg tgt_seq trg_seq tgt_ids",
    "real_tokens": "attention_mask keep keep_mask valid valid_mask real",
    "pad_tokens": "key_padding_mask src_key_padding_mask tgt_key_padding_mask is_pad",
    "kept_cache": "kv_cache kv_caches cache_k k_cache key_cache cached_k cached_keys past_kv past_key_values",
    # Words within a name
    "causal_word": "causal gpt decoder autoregressive tril",
    "encoder_word": "bert roberta mlm masked bidirectional",
    "classifier_word": "classifier classification answering",
    "cache_word": "cache caches cached past kv",
    "position_word": "pos position positions positional wpe rope rotary freq freqs cos sin",
    "length_word": "len length seq seqlen context ctx block positions maxlen",
    "model_width": "d_model embed_dim hidden_size n_embd model_dim hidden_dim dim",
    "held_divisor": "sqrt_dim sqrt_d sqrt_dk sqrt_d_k norm_factor scaling_factor",
    "keeps_word": "keep allow allowed visible valid",
    "blocks_word": "ignore ignored blocked hide masked forbidden",
    "keys_in_window": "sliding_window sliding_window_size",
    "held_causal": "causal is_causal",
    "attention_word": "attention attn attend att sdpa mha",
    "other_attention_word": "linear linearized performer favor nystrom linformer sigmoid relu cosine "
    "retention delta sparsemax entmax",
    "buffer_word": "out output buf buffer work workspace scratch cache table",
    # Modules
    "batch_first": "batch_first",
    "target_mask": "tgt_mask",
    "head_mask": "head_mask layer_head_mask",
    "scale_divisor_squared": "query_pre_attn_scalar",
    "scale_multiplier": "attention_multiplier",
    "scale_switch": "scale_attn_weights",
    "scale_by_depth": "scale_attn_by_inverse_layer_idx",
    "layer_index": "layer_idx",
    "yarn_factor": "factor",
    "yarn_mscale": "mscale_all_dim",
    "rotary_switch": "use_rope use_rotary rope rotary",
    "model_type": "model_type",
    "rotary_word": "rotary rope",
    "adding_word": "additive",
    "heads_word": "attention attn mha mhsa transformer qkv query head heads",
    "other_mixer_word": "mamba ssm rwkv retention hyena performer deltanet linearattention linearattn gla "
    "lightning xca crosscovariance factoratt factorattn channelattention",
    # Rotary declarations. A "bare" name counts only on a rotary part, or beside other rotary fields.
    "rotary_part": "rope rotary rotary_emb rotary_embedding rotary_pos_emb",
    "rotary_config": "model_args hparams",
    "rotary_parameters": "rope_parameters rope_scaling rope_adjustments rope_freq",
    "base_word": "theta base",
    "bare_base": "theta base",
    "rotary_type": "rope_type type rope_scaling_type",
    "rotary_factor": "factor scaling_factor scale_factor rope_scaling_factor rope_factor rope_scale_factor",
    "rotary_divisor": "rope_condense_ratio interpolation_factor interpolate_factor",
    "rotary_gain": "attention_factor",
    "original_context": "original_max_position_embeddings original_max_seq_len original_seq_len "
    "initial_context_length old_context_len original_context_length",
    "longest_context": "max_position_embeddings max_seq_len",
    "fallback_context": "max_position_embeddings",
    "yarn_fast": "beta_fast ntk_beta rope_ntk_beta",
    "yarn_slow": "beta_slow ntk_alpha rope_ntk_alpha",
    "yarn_turned_mscale": "mscale",
    "llama3_fast": "high_freq_factor rope_high_freq_factor",
    "llama3_slow": "low_freq_factor",
    "other_scheme_field": "truncate short_factor long_factor short_mscale long_mscale alpha use_scaled_rope "
    "mrope_section mrope_interleaved interleaved llama_4_scaling_beta finetuned",
    "bare_scheme_field": "type factor scaling_factor scale_factor alpha",
    "scheme_word": "ntk yarn xpos longrope",
    "stretch_word": "scale scaled scaling factor ratio alpha rescale learned learnable multiplier type",
    "stretched_part_word": "scaled scaling dynamic linear llama3 long su",
    "grid_word": "vision visual image video spatial axial grid 2d 3d nd",
    "rotary_count": "rotary_dim rotary_ndims rope_dim rot_dim qk_rope_head_dim rope_n_elem rotary_emb_dim",
    "rotary_fraction": "partial_rotary_factor rotary_pct rotary_percentage rope_pct rotary_emb_fraction",
    "neighbours_switch": "rotary_interleaved rotary_emb_interleaved rope_interleaved rope_traditional",
    "bare_neighbours_switch": "interleaved traditional",
    "halves_switch": "is_neox_style",
    "regrouping_switch": "rope_interleave",
    "other_rotary_switch": "use_mem_rope use_rotary_embedding use_rotary_embeddings use_rotary_emb "
    "apply_rope",
    "unturned_switch": "alibi use_alibi nope use_nope is_nope no_rope is_cross_attention cross_attention",
    "unturned_word": "nope cross crossattention xattn",
    "position_type": "position_embedding_type position_embeddings_type pos_emb_type pos_type",
    "choice_word": "layer layers interval every pattern",
    # Which layer is which
    "any_layer_index": "layer_idx block_idx layer_id layer_index",
    "layer_type": "rope_layer_type layer_type",
    "layer_types": "layer_types",
    "layer_pattern": "sliding_window_pattern global_attn_every_n_layers",
    "local_word": "local sliding swa",
    "local_switch": "is_sliding is_local is_local_attention",
    "local_layers": "rope_indices",
    "turned_layers": "no_rope_layers",  # despite its name, 1 marks a layer that turns
    "scaled_layers": "rope_scaling_layers",
    "layer_bases": "layer_rope_theta",
    # Inside a layer
    "context_word": "context encoder cross memory cond condition added",
    "attention_part_word": "q k v o wq wk wv wo query key value out output proj dense norm layernorm "
    "relative rel sink sinks gate",
    "state_space_weight": "A_log dt_bias",
    "gain_word": "scale scaling multiplier mult",
    "relative_word": "relative rel rpe rpb",
    "frequency_attribute": "inv_freq inv_freqs freqs freq theta inv_frequency frequencies",
    "turned_values_switch": "rotary_value rotary_embed_values rope_values",
    "decaying_rotary_switch": "use_xpos rotary_xpos xpos xpos_rel_pos xpos_scale_base",
    "whole_head_width": "qk_head_dim q_head_dim",
    "chunk_length": "attention_chunk_size",
    "alibi_setting": "alibi_bias_max alibi_num_heads",
    # The rest
    "module": "module",
    "eps": "eps variance_epsilon",
    "config": "config cfg args params",
}
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def names(*concepts: str) -> tuple[str, ...]:
    return tuple(name for concept in concepts for name in NAMES[concept].split())


def words_of(name: str) -> list[str]:
    """`CausalSelfAttention` and `causal_self_attention` have the same."""
    return [word.lower() for word in WORD.findall(name)]


def has_word(name: str, *concepts: str) -> bool:
    """Two neighbouring words also count as one, as in `RoPE`. A name with a "no" has only such a pair."""
    words = words_of(name)
    pairs = {first + second for first, second in pairwise(words)}
    if {"non", "no", "not"}.isdisjoint(words):
        return not pairs.union(words).isdisjoint(names(*concepts))
    return any(pair.startswith("no") for pair in pairs.intersection(names(*concepts)))


def role_in(name: str) -> str | None:
    """The one role that a name gives a tensor, as `k_proj`, `wk` and `key_states` do."""
    words = {re.sub(r"^[wx]?([qkv])s?$", r"\1", word) for word in words_of(name)}
    nouns = {"queries": "q", "keys": "k", "values": "v"}
    roles = [noun for noun, concept in nouns.items() if not words.isdisjoint(names(concept))]
    return roles[0] if len(roles) == 1 and words.isdisjoint(("kv", "qk", "qkv")) else None
