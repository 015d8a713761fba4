"""Each query sees exactly the keys that the rules admit. With q = 0, the output spells them out."""

from attnspec import law
from attnspec.kinds.attention.cases import (
    ENCODINGS,
    MASK_AXES,
    MASKS,
    OFFSETS,
    VISIBILITY,
    WINDOWS,
    attention_cases,
)

PAST_A_TILE = {"keys": [1, 2, 5, 17, 70, 130, 300], "queries": [1, None, 2, 3, 19, 67, 200]}
READ = VISIBILITY | PAST_A_TILE | {"value_width": None}
# Pairs of the few axes that decide an edge are cheap when the others hold still.
FEW = READ | {"batch": 2, "kv_heads": 2, "group": 1, "width": 16, "pairs": True}
# Whole tiles that no query sees, before and between those that some query does.
GAPS = READ | {"batch": 1, "kv_heads": 1, "group": 1, "keys": [300, 700], "queries": [1, 3], "causal": False}
# A decode path may take its one query for the last token, whatever the offset says.
ONE_QUERY = READ | {"queries": 1, "keys": [70, 130], "causal": True, "offset": [1, 3, 40]}
# A causal rule that is folded into the mask may take its shape from the mask's.
FOLDED = READ | {"queries": [None, 3], "keys": [5, 17], "causal": True, "mask": ["all", "random"]}
AS_MASK = {"mask_encoding": ["bool", "number"], "mask_axes": MASK_AXES}
AS_BIAS = {"mask_encoding": ["infinite", "lowest"], "bias_axes": MASK_AXES}


@law("attention.offset", attention_cases(needs="offset", **ONE_QUERY))
@law("attention.mask", attention_cases(needs="mask", **FOLDED, **AS_MASK))
@law("attention.mask", attention_cases(needs="mask", **FOLDED, **AS_BIAS))
@law("attention.mask", attention_cases(needs="mask", mask=["left", "blocks"], **GAPS, draws=20))
@law("attention.padding", attention_cases(needs="padding", padding=["left", "blocks"], **GAPS))
@law("attention.mask", attention_cases(needs="mask", mask=MASKS, **READ, **ENCODINGS, draws=30))
@law("attention.mask", attention_cases(needs="bool_mask", mask=MASKS, **READ))
@law("attention.mask", attention_cases(needs="additive_mask", mask=MASKS, **READ))
@law("attention.padding", attention_cases(needs="padding", padding=["right", "left", "random"], **READ))
@law(
    "attention.lengths", attention_cases(needs="lengths", lengths=["keys", "both", "full"], **READ, draws=30)
)
@law(
    "attention.lengths", attention_cases(needs="empty_sequences", lengths="some_empty", **READ, batch=[2, 3])
)
@law("attention.causal_edge", attention_cases(needs="causal", causal=True, **FEW))
@law("attention.offset", attention_cases(needs="offset", causal=True, offset=OFFSETS, **READ, draws=20))
@law("attention.window", attention_cases(needs="window", window=WINDOWS, **FEW))
def test_a_query_sees_exactly_its_keys(attend, case):
    attend.assert_right(case.inputs())
