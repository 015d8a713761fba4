"""What a true diagnosis of each fault says, in the form that `gallery/diagnoses.py` describes."""

BACK = "forward pass is right|backward pass gets"
LEAK = "leak first shows"
TABLE = rf"""
alibi_negated ; bias has the wrong sign
base_ignored ; rotary base.*uses 10000
causal_in_training_only ; training.*causal|causal.*training ; causal rule|causal ; training
eval_dropout ; random|dropout
flag_ignored ; causal rule is not applied
inner_scale ; not scaled
keys_detached ; No gradient flows into.*\bk\b ; ; {BACK}
keys_unturned ; Only one of q and k
late_edge ; sees one key too many|also sees key i\+1
lopsided_window ; window.*(ahead|wider|further) ; length > 4 ; window comes from
masked_late ; zeroed after the softmax
merged_flat ; merged by a reshape
mixed_sharing ; Keys are shared as 0,1,0,1
model_width ; √\(model width\)
output_unused ; never applies.*output projection
spare_matrix ; spare.weight, which never affects
padding_ignored ; padding is not applied
padding_of_first ; first sample's padding ; padding.*batch > 1
rootless ; divided by the head width
split_flat ; split by a reshape
time_norm ; second|norm ; ; {LEAK}
timid_fill ; Hidden scores.*(finite|30) ; ; hidden
torch_encoder_layer ; no_grad.*(mask|bias) ; mask bias ; no_grad
unscaled ; not scaled
values_turned ; values are rotated
wrong_axis ; softmax runs over the queries
backward_breaks ; breaks by accident
batch_first_ignored ; right with layout=sequence_first|--set layout=sequence_first ; batch > 1
config_ignored ; query_pre_attn_scalar
context_of_one_length ; breaks by accident
flag_breaks ; breaks by accident
holds_model_width ; √\(model width\)
holds_no_root ; divided by the head width
holds_the_root ; multiplied by √\(head width\)
keep_mask_inverted ; mask=block ; mask
mask_raises ; breaks by accident
odd_flag_late ; also sees key i\+1
odd_mask_one_sided ; mask.*later ; mask ; {LEAK}|padding is not applied
positions_ignored ; positions.*ignored ; positions
rotary_never_called ; turns neither q nor k
second_misscaled ; divided by the head width
sees_the_future ; causality=never|causal rule is not applied
silently_sequence_first ; first axis|across the batch|layout=sequence_first
training_breaks ; breaks by accident
gains_after_turning ; after the rotation
gated_merged_flat ; joined without being transposed
grouped_unlike ; not grouped alike
keys_as_values ; serves as both the keys and the values
keys_turn_backwards ; opposite directions
no_softmax ; No softmax
norm_discarded ; thrown away
offsets_scrambled ; not a function of the offset
weights_transposed ; weights.*transposed
cache_is_never_read ; does not read the earlier tokens ; split
cache_keeps_the_last_part ; leaves the cache or its count wrong ; split ; first step
cache_written_at_the_front ; first step that reads the cache is wrong ; split
cached_chunks_see_one_more ; later chunk of several tokens is wrong ; split chunks
cached_rule_top_left ; first step that reads the cache is wrong ; split
cached_turns_restart ; first step that reads the cache is wrong ; split
"""
