"""What a true diagnosis of each fault says, in the form that `gallery/diagnoses.py` describes."""

BACK = "forward pass is right|backward pass gets"
TABLE = rf"""
odd_switch_leaks ; also sees key i\+1 ; causal
odd_window_lopsided ; window.*(ahead|right|wide) ; window
undefined_name_when_causal ; breaks by accident
keep_mask_blocks ; mask=block|mask.*(opposite|inver) ; a mask
sliding_window_one_too_wide ; window_edge=inclusive|window.*(back|left|wide) ; window
causal_flag_always_breaks ; breaks by accident
breaks_unless_causal ; breaks by accident
breaks_with_mask_and_causal ; breaks by accident
causal_in_name_only ; causality=optional|causal rule is not
left_window_too_wide ; window.*(back|left|wide) ; window
offset_inside_the_keys_ignored ; offset is (not|ignored) ; offset
long_lengths_ignored ; lengths (are|is) (not|ignored) ; lengths
flagged_rectangle_leaks ; also sees ; more keys than queries
flagged_width_misscaled ; scale|multiplied|divided ; head width > 64
lone_right_side_ignored ; window is not ; window
mask_beside_a_bias_ignored ; (mask|bias) is not ; mask
transformers_is_causal_ignored ; causal rule is not ; causal
transformers_boolean_mask_added ; mask=additive|mask is added ; a mask
lse_gradient_negated ; gradient.*log-sum-exp ; lse ; {BACK}
own_backward_always_breaks ; breaks by accident
quietly_cycles_groups ; 0,1,0,1
scaled_by_model_width ; scale|multiplied|divided
backward_always_causal ; backward.*causal rule is applied ; ; {BACK}
backward_default_scale ; backward.*whatever scale ; explicit scale ; {BACK}
backward_drops_key_tail ; ; keys > 128.*not a multiple of 128 ; {BACK}
backward_in_bfloat16 ; backward.*bfloat16 ; ; {BACK}
backward_redraws_dropout ; backward.*drop ; gradients.*dropout|dropout.*gradients ; {BACK}
backward_without_cap_slope ; derivative of the cap ; a cap ; {BACK}
backward_without_padding ; backward.*padding is not ; padding ; {BACK}
backward_without_row_term ; softmax.*term ; ; {BACK}
backward_without_window ; backward.*window is not ; window ; {BACK}
bias_detached ; No gradient flows into bias ; ; {BACK}
broadcast_bias_gradient_averaged ; bias.*(mean|averag) ; bias axes|broadcast ; {BACK}
empty_row_poisons_gradients ; no visible key ; no visible key ; {BACK}|NaN
group_gradients_averaged ; (mean|averag).*group|group.*(mean|averag) ; per key head > 1 ; {BACK}
keys_detached ; No gradient flows into k\. ; ; {BACK}
no_gradient_through_lse ; gradient.*log-sum-exp ; lse ; {BACK}
saved_lse_swallows_the_sum ; backward.*weights.*forward ; bias|far (above|below) ; {BACK}
sinks_detached ; No gradient flows into sinks ; ; {BACK}
bias_indexed_by_head ; ; bias axes.*B1
channels_past_128 ; ; head width > 128
decode_loses_group ; 0,1,0,1, not ; keys > 4095
decode_loses_sample ; first sample's values ; keys > 1024
expanded_k_assumed_packed ; ; strides.*expanded ; layout|strides
filler_in_the_sum ; filler|scores? of zero ; keys > 64.*not a multiple of 64
groups_in_a_cycle ; KV heads are shared as 0,1,0,1
heads_merged_by_view ; merged by a reshape
k_offset_ignored ; ; strides.*(offset|padded) ; layout|strides
key_mask_on_first_row ; ; mask axes.*1S
last_key_of_full_tile ; last key ; keys a multiple of 64
lone_last_key_dropped ; last key ; one more than a multiple of 128
mask_assumed_packed ; ; strides.*mask ; layout|strides
mask_of_first_head ; first head's mask
output_has_query_width ; width of q ; value width (other|differ) ; shape
output_left_in_float32 ; float32 ; float16 or bfloat16
output_not_rescaled ; output.*not rescaled ; keys > 32
q_assumed_packed ; ; strides.*\bq\b ; layout|strides
query_tail_unwritten ; ; queries > 128.*not a multiple of 128
raises_past_a_tile ; ; mask.*keys > 32 ; raises
sinks_by_kv_head ; sink of its first ; sinks.*per key head > 1
softmax_over_queries ; softmax runs over the queries
splits_capped ; ; keys > 6144
tail_tile_dropped ; ; keys > 64.*not a multiple of 64
upstream_assumed_packed ; ; strides.*upstream ; {BACK}|layout|strides
v_channels_assumed_adjacent ; ; strides.*\bv (transposed|sliced) ; layout|strides
values_grouped_differently ; Values are shared as 0,1,0,1
weights_averaged_over_heads ; weights.*(mean|averag).*heads ; weights.*heads ; returned weights
width_tail_dropped ; ; width > 64.*not a multiple of 32
bias_read_as_bool ; non-zero bias hides
bias_scaled ; bias is added before the scale
bool_mask_added ; boolean mask is added
cap_after_bias ; cap squeezes the bias
cap_after_mask ; cap comes after the mask
empty_row_is_nan ; no visible key.*NaN
empty_row_leaks ; no visible key.*(mean|hidden)
empty_row_poisons_head ; no visible key ; no visible key ; NaN
empty_split_counts ; ; (hidden|mask|padding|causal|window|lengths).*keys > 48
empty_split_divides_by_zero ; ; (hidden|mask|padding|causal|window|lengths).*keys > 48 ; NaN
exponent_clamped ; clamped|hidden keys? .*weight
hidden_first_tile ; ; (hidden|mask|padding|window).*keys > 64 ; NaN
hidden_scores_finite ; Hidden scores.*(finite|50,?000) ; far below
low_bias_hides ; bias.*(below|hides) ; bias.*(far_below|far below|sunken)
mask_after_softmax ; zeroed after the softmax
mask_or_padding ; either the mask or ; mask.*padding
maximum_over_hidden_keys ; maximum.*hidden ; ; hidden key
minus_ten_thousand ; Hidden scores.*(finite|10,?000) ; far below ; hidden key
polarity_flipped ; mask is inverted
positive_bias_clamped ; bias.*(above zero|positive)
square_mask_transposed ; mask is transposed
stops_at_hidden_tile ; ; (hidden|mask|padding|window).*keys > 128
accumulates_in_dtype ; (accumulat|sum).*(dtype|float16) ; float16.*keys >
bfloat16_through_float16 ; values.*\bfloat16 ; (large|tiny) values.*bfloat16 ; NaN|{BACK}
bias_in_float16 ; bias.*\bfloat16
bias_left_in_base_e ; bias.*base 2
cap_before_scale ; cap comes before the scale
epsilon_in_denominator ; (0\.0001|1e-0?4).*denominator
float16_through_bfloat16 ; values.*bfloat16 ; with float16 \(not
lse_in_base_two ; log-sum-exp is a logarithm to base 2
lse_in_bfloat16 ; log-sum-exp.*bfloat16 ; ; returned log-sum-exp is not
lse_without_sink ; leaves out the sink
maximum_of_whole_head ; One maximum ; (hundreds|underflow|far|spike).*queries > 1 ; NaN
maximum_starts_at_zero ; maximum starts at zero ; underflows|far below
product_in_tf32 ; TF32|ten bits ; with float32 \(not
product_overflows_float16 ; (q·k|product).*overflow ; ; overflows float16
scale_from_model_width ; √\(model width\)
scale_from_padded_width ; padd.*multiple of 8 ; width not a multiple of 8
scale_from_value_width ; √\(value width\)
scale_loses_sign ; sign of the scale
scale_on_top_of_default ; multiplies the default
scale_two_percent_off ; 1\.02|2% ; with bfloat16
scores_clamped ; clamped to ±50 ; hundreds|overflows|far above
sink_in_every_split ; sink is counted ; sinks.*keys > 48
sink_scaled ; sink is multiplied by the scale
small_weights_pruned ; [Ww]eights below
softmax_unstabilised ; No maximum is subtracted ; overflows|underflows ; NaN
splits_merged_in_base_two ; ; keys > 48
total_not_rescaled ; sum.*not rescaled ; keys > 64
weighted_sum_overflows_float16 ; values.*overflow ; ; overflows float16
weights_in_bfloat16 ; weights.*bfloat16
zero_scale_is_default ; whatever scale|scale of zero ; scale \(0\.0\)
bias_lost_without_grad ; (bias|mask) is not applied
causal_lost_with_dropout ; causal rule is not applied ; causal.*dropout
causal_lost_with_full_mask ; causal rule is not applied ; mask \(all\).*causal
causal_lost_with_mask ; causal rule is not applied ; mask.*causal
causal_lost_with_weights ; causal rule is not applied ; causal.*weights
dropout_before_softmax ; [Dd]ropped keys leave the denominator|before the softmax
dropout_frozen ; calls?\b
dropout_in_eval ; [Dd]ropout.*outside training ; dropout.*training off
dropout_lost_with_causal ; [Nn]othing is dropped ; causal.*dropout
dropout_not_rescaled ; not (scaled up|rescaled)
dropout_of_whole_rows ; all of its keys|keys.*same
dropout_rate_a_fifth_high ; 1\.2|fifth ; ; rate
dropout_rate_inverted ; chance of keeping ; ; rate
dropout_repeats_each_tile ; keys 64 apart|repeats along the keys
dropout_shared_by_heads ; heads
dropout_shared_by_queries ; queries
dropout_shared_by_samples ; samples
lengths_lost_with_bias ; lengths of the keys are not ; bias.*lengths
scale_lost_with_grad ; whatever scale ; scale.*gradients
scale_lost_with_groups ; whatever scale ; scale.*per key head
sinks_lost_in_bfloat16 ; sinks are not applied ; sinks.*bfloat16
softcap_ignored ; cap is not applied
softcap_lost_with_window ; cap is not applied ; cap.*window
weights_before_mask ; weights.*before.*(mask|hidden) ; ; returned weights
window_lost_when_decoding ; window is not applied ; window.*queries = 1
blind_to_itself ; own key
boundary_key_shared ; just past|first key of the next ; samples > 1
causal_by_default ; applied though it is off
causal_only_on_first_tile ; ; causal.*(keys|queries) > 6[45]
causal_skipped_for_one_query ; causal rule is not applied ; causal.*queries = 1
corner_bottom_right ; starts from the bottom right
corner_clamped ; starts from the top left ; more queries than keys
corner_top_left ; starts from the top left
documents_see_the_past ; earlier (samples|documents) ; causal.*samples > 1
length_inclusive ; just past
longest_length_for_all ; longest|lengths of the keys are not ; lengths.*samples > 1
negative_offset_clamped ; negative offset|with no offset ; offset \(-1\)
offset_ignored ; with no offset
one_corner_for_all ; corner of the whole ; causal.*samples > 1
padding_assumed_right ; padding.*(count|right) ; padding \((left|random|blocks)
padding_of_first_sample ; first sample's padding
page_table_of_first_sample ; ; keys > \d\d.*samples > 1
positions_in_dtype ; [Pp]ositions ; float16.*(keys|queries) > (25[67]|204[89])
positions_in_float16 ; [Pp]ositions ; window.*keys > 20\d\d
sees_one_ahead ; sees one key too many|also sees key i\+1
window_ignores_corner ; window.*top left ; window.*more (keys|queries)
window_of_zero_unbounded ; window is not applied|reach of zero ; window \(\(0,
window_one_short ; lacks its leftmost
window_rounded_to_tile ; ; window.*keys > 1[23]\d
window_sides_swapped ; sides are swapped
causal_written_into_mask ; (writes|overwr).*mask
history_cut_off ; ; keys > 512
keys_cached_by_address ; same storage|address
mean_of_values ; same weight
output_buffer_reused ; later call overwrites|buffer
padded_values_zeroed_in_place ; (writes|overwr).*\b(v|value)
q_scaled_in_place ; (writes|overwr).*\b(q|query)
scale_hard_coded ; 0\.125|64
scale_sticks ; (earlier|previous|another) call
statistics_shared_between_calls ; backward.*(later|latest|another) call ; ; {BACK}
upstream_overwritten ; (writes|overwr).*upstream
window_cached_by_shape ; (earlier|previous|another) call
zeros ; output is zero
"""
