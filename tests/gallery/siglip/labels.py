"""What a true diagnosis of each fault says, in the form that `gallery/diagnoses.py` describes."""

BACK = "forward pass is right|backward pass gets"
TABLE = rf"""
DividedByGlobalBatch ; factor of the world size
GatherWithoutGradient ; no gradient through the exchange
GradientGoesForwards ; wrong rank ; ; {BACK}
LocalNegativesOnly ; local negatives only
LogarithmAsItIs ; promises temperature=log|--set temperature=linear
MatchesInEveryBlock ; diagonal|labelled as match
OneHopTooMany ; block counted twice
SameNeighbourEachHop ; block counted twice|same neighbour
StartsAsALogarithm ; promises temperature=log|--set temperature=linear
StartsFromZero ; Start from the paper's values|With nothing else changed
backward_pass_breaks ; by accident
bfloat16_logits ; logits.*bfloat16
bias_gradient_doubled ; bias.*(twice|2 times) ; ; {BACK}
bias_hard_coded ; bias
bias_ignored ; bias is (not|never)
bias_outside ; bias
bias_scaled ; bias is added before
bias_subtracted ; bias has the wrong sign
chunk_labels_restart ; ; n > 512
diagonal_blocks_only ; ; n > 128
large_guard ; shorter than|guard ; short
lengths_detached ; gradient.*length ; ; {BACK}
log_of_sigmoid ; sigmoid underflows ; bias -200|t (117|2000) ; infinite
logits_clamped ; clamped to ±80 ; bias -200|t (117|2000)
matches_subtracted ; cancel
matches_twice ; match.*twice
mean_of_chunk_means ; chunk ; chunk
mean_over_pairs ; n²
never_divided ; not divided
normalised_over_the_batch ; normalis
one_tower_normalised ; y is not normalised
prime_as_it_is ; promises temperature=log|--set temperature=linear
reshaped_into_chunks ; by accident ; chunk
switch_ignored ; still normalises ; switch set to False ; {BACK}
tail_dropped ; ; n > 1024
temperature_detached ; No gradient flows into.*temperature ; ; {BACK}
temperature_divides ; temperature divides
text_detached ; No gradient flows into y ; ; {BACK}
unnamed_bias_subtracted ; bias has the wrong sign
upper_triangle ; triangle
wholly_detached ; No gradient flows|without=backward ; ; {BACK}
zero_one_labels ; labels.*0 and 1
"""
