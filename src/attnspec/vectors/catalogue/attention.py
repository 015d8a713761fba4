"""The fixed cases for attention."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from attnspec.core.options import DTYPES
from attnspec.kinds.attention import traces as attention_traces
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.vectors.catalogue.recipe import BOTH_SIZES, SINGLE, USUAL, WIDE, Recipe, seed_of

BASE = {"keys": 19, "width": 8, "scores": "normal", "values": "normal"}
HEADS = {"batch": 2, "kv_heads": 2, "keys": 7}
# With q = 0, the output spells out which keys a query sees.
SEEN = {"scores": "zero", "values": "one_hot"}
# Under low scores a filler lane of zeros takes all the weight.
LOW = {"scores": "negative", "values": "shifted"}
EITHER = {"": {}, "-causal": {"causal": True}}
CORNERS = {"top-left": "top_left", "bottom-right": "bottom_right"}


def attention(
    name: str, clause: str, note: str, dtypes: Iterable[str] = SINGLE, /, **fields: Any
) -> Iterator[Recipe]:
    """`fields` are those of the case, and its `corner`. The clause "accuracy" stands for each dtype's own."""
    corner = fields.pop("corner", "top_left")
    for dtype in dtypes:
        case = AttentionCase(dtype=dtype, seed=seed_of(name)).but(**BASE | fields)
        full = (
            f"accuracy.{dtype}"
            if clause == "accuracy"
            else clause
            if "." in clause
            else f"attention.{clause}"
        )
        if case.trace:
            case = attention_traces.with_shape_of_trace(case)
        yield Recipe(f"attention-{name}-{dtype}", full, note, case, {"causal": corner})


def both(name: str, *aim: Any, **fields: Any) -> Iterator[Recipe]:
    """Kernels often have one path with the causal rule and another without."""
    for suffix, rule in EITHER.items():
        yield from attention(name + suffix, *aim, **fields, **rule)


def cornered(name: str, *aim: Any, **fields: Any) -> Iterator[Recipe]:
    for suffix, corner in CORNERS.items():
        yield from attention(f"{name}-{suffix}", *aim, corner=corner, **fields)


def dashed(name: object) -> str:
    return str(name).replace("_", "-").lower()


def formula() -> Iterator[Iterable[Recipe]]:
    for name, trace in attention_traces.TRACES.items():
        yield attention(f"trace-{dashed(name)}", "traces", trace.note, DTYPES, trace=name)
    yield both("plain", "output", "A wrong default scale, or a softmax over the wrong axis.", DTYPES)
    yield both("one-token", "output", "An axis of size 1 that is squeezed away.", USUAL, keys=1)
    note = "Samples, heads and positions that are mixed up."
    yield both("heads", "output", note, DTYPES, batch=2, kv_heads=3, keys=5)
    yield both("samples", "output", note, batch=3, keys=5)
    note = "Axes that are told apart by their sizes, which are all equal here."
    yield both("equal-axes", "output", note, batch=4, kv_heads=4, keys=4, width=4)
    note = "Samples or heads past the first few that are skipped or wrap around."
    yield attention("many-heads", "output", note, kv_heads=33, keys=2)
    yield attention("many-samples", "output", note, batch=17, keys=2)
    for queries, keys in (1, 19), (3, 19), (19, 3):
        note = "One length that is used for both queries and keys."
        yield attention(
            f"cross-{queries}x{keys}", "cross", note, USUAL, **HEADS | {"keys": keys}, queries=queries
        )
    for width in 5, 24:
        note = "A default scale, or a stride, taken from the wrong width."
        yield both(f"value-width-{width}", "value_width", note, keys=7, kv_heads=2, value_width=width)
    for kv_heads, group in (1, 4), (2, 2), (2, 3), (3, 2), (2, 8):
        note = "A query head that reads the wrong key or value head."
        heads = {"batch": 2, "kv_heads": kv_heads, "group": group, "keys": 3}
        yield both(f"groups-{kv_heads}x{group}", "grouping", note, **heads)
        yield attention(f"groups-{kv_heads}x{group}-decode", "grouping", note, USUAL, **heads, queries=1)


def scoring() -> Iterator[Iterable[Recipe]]:
    for name, scale in {"one": 1.0, "small": 0.37, "zero": 0.0, "negative": -0.6}.items():
        note = "A scale that is ignored, applied twice, put under a root, or taken for absent."
        yield both(f"scale-{name}", "scale", note, BOTH_SIZES, keys=7, scale=scale)
    for axes in "BHLS", "B1LS", "11LS", "1HLS", "B11S", "1H1S":
        note = "A bias that is scaled, or broadcast along the wrong axis."
        yield attention(f"bias-{dashed(axes)}", "bias", note, **HEADS, bias="normal", bias_axes=axes)
    for bias, note in {
        "integers": "A bias that is read as a mask.",
        "slopes": "A bias that is indexed within a tile, or lost under the causal rule.",
        "steep": "A maximum that is taken before the bias is added, or a bias that is clamped.",
    }.items():
        yield both(f"bias-{bias}", "bias", note, USUAL, keys=35, bias=bias)
    note = "A very low bias that is taken for a mask."
    yield attention("bias-far-below", "bias", note, WIDE, bias="far_below")
    note = "A float32 bias that is read as the inputs' dtype."
    yield attention("bias-float32", "bias", note, DTYPES[1:], bias="normal", float32_bias=True)
    for cap in 2, 30:
        note = "A cap that comes before the scale, or gives weight to a hidden key."
        yield both(f"softcap-{cap}", "softcap", note, USUAL, scores="sharp", softcap=float(cap))
    for sinks in "normal", "dominant", "negligible":
        note = "A sink that is scaled, left out of the maximum, or taken from another head."
        yield both(f"sinks-{sinks}", "sinks", note, BOTH_SIZES, kv_heads=2, keys=5, sinks=sinks)
    note = "A sink that is counted once for each tile or split."
    yield attention("sinks-tiles", "sinks", note, keys=300, queries=2, sinks="normal", values="shifted")
    note = "Weights that are not normalised, or not zero at hidden keys."
    yield both("weights", "weights", note, USUAL, **HEADS, returns="weights")
    note = "A log-sum-exp in base 2, or without the maximum."
    yield both("lse", "lse", note, USUAL, keys=70, returns="lse")
    note = "A backward pass that forgets the scale, the causal rule or the softmax's own term."
    yield both("gradients", "gradients", note, DTYPES, grad="q k v")
    note = "Gradients of keys and values that are not summed over their group."
    yield attention("gradients-groups", "gradients", note, kv_heads=2, group=2, keys=5, grad="q k v")
    note = "Gradients that are overwritten by a later tile."
    yield both("gradients-tiles", "gradients", note, keys=131, grad="q k v")


def hiding() -> Iterator[Iterable[Recipe]]:
    for axes in "BHLS", "B1LS", "11LS", "1HLS", "B11S":
        note = "A mask that is inverted, transposed, or broadcast along the wrong axis."
        yield attention(f"mask-{dashed(axes)}", "mask", note, **HEADS, mask="random", mask_axes=axes)
    yield both("mask-all", "mask", "A fast path for a mask that hides nothing.", keys=7, mask="all")
    for encoding in "infinite", "lowest":
        note = "A hidden score that turns into NaN."
        yield both(f"mask-{encoding}", "mask", note, USUAL, mask="random", mask_encoding=encoding)
    for pattern in "left", "blocks":
        note = "A tile with no visible key that poisons the row, or ends its loop."
        sparse = {"batch": 2, "keys": 300, "queries": 2}
        yield attention(f"mask-{pattern}-tiles", "mask", note, BOTH_SIZES, **SEEN, **sparse, mask=pattern)
        yield attention(f"padding-{pattern}-tiles", "padding", note, **SEEN, **sparse, padding=pattern)
        yield attention(f"mask-{pattern}-self", "mask", note, keys=131, mask=pattern)
    for pattern in "left", "right", "random":
        note = "Padding that is assumed to lie at one end, or taken from another sample."
        yield both(f"padding-{pattern}", "padding", note, **HEADS, padding=pattern)
    for lengths in "keys", "both", "some_empty":
        note = "A length that is off by one or another sample's, or a corner taken from the padded size."
        ragged = {"batch": 3, "lengths": lengths}
        yield attention(f"lengths-{dashed(lengths)}", "lengths", note, BOTH_SIZES, **ragged)
        yield cornered(f"lengths-{dashed(lengths)}", "lengths", note, **ragged, causal=True)
        yield cornered(
            f"lengths-{dashed(lengths)}-cache", "lengths", note, **ragged, causal=True, queries=3, keys=70
        )
    for queries, keys in (1, 19), (2, 19), (3, 130), (19, 5), (67, 130), (130, 67):
        note = "A causal edge that starts from the other corner, or skips the wrong tiles."
        sizes = {"queries": queries, "keys": keys}
        yield cornered(f"causal-{queries}x{keys}", "causal_edge", note, **SEEN, **sizes, causal=True)
    for name, offset in {"1": 1, "40": 40, "negative": -1}.items():
        note = "An offset that is ignored, off by one or clamped."
        yield attention(
            f"offset-{name}", "offset", note, **SEEN, causal=True, queries=19, keys=70, offset=offset
        )
    for left, right in (0, 0), (1, 0), (2, 2), (2, 5), (3, None), (None, 2), (16, 16), (31, 0), (64, 0):
        note = "A window that is one key off, mirrored, taken for absent, or rounded to tiles."
        name, keys = f"window-{dashed(left)}-{dashed(right)}", 3 * max(left or 0, 6) + 1
        yield both(name, "window", note, **SEEN, keys=keys, window=(left, right))
    for queries, (suffix, rule), reach in product((1, 3), EITHER.items(), (0, 2)):
        note = "A window that does not move with the causal edge."
        name = f"window-2-{reach}-{queries}x70{suffix}"
        yield cornered(name, "window", note, **SEEN, **rule, queries=queries, keys=70, window=(2, reach))
    rules: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "mask": {"mask": "random"},
        "padding": {"padding": "random"},
        "window": {"window": (2, 2)},
        "lengths": {"lengths": "both", "batch": 2},
    }
    for name, how in rules.items():
        note = "A hidden key with a huge score and value, which shows any weight that it keeps."
        yield attention(f"hidden-{name}", "hidden_keys", note, USUAL, **how, keys=9)
        note = "A finite stand-in for -inf, such as -1e4, which these visible scores lie below."
        yield attention(f"hidden-{name}-far", "hidden_keys", note, DTYPES, **how, keys=9, scores="far_below")


def combinations() -> Iterator[Iterable[Recipe]]:
    options: dict[str, dict[str, Any]] = {
        "causal": {"causal": True},
        "mask": {"mask": "random"},
        "padding": {"padding": "random"},
        "lengths": {"lengths": "both"},
        "window": {"window": (2, 2)},
        "bias": {"bias": "normal"},
        "scale": {"scale": 0.6},
        "softcap": {"softcap": 2.0},
        "sinks": {"sinks": "normal"},
        "groups": {"group": 2},
        "decode": {"queries": 1},
        "lse": {"returns": "lse"},
        "weights": {"returns": "weights"},
    }
    names = list(options)
    for first, second in [(a, b) for place, a in enumerate(names) for b in names[place + 1 :]]:
        note = f"One of {first} and {second} that is lost or misplaced beside the other."
        fields = HEADS | {"keys": 5} | options[first] | options[second]
        yield attention(f"{first}-with-{second}", "combinations", note, **fields)


def sizes() -> Iterator[Iterable[Recipe]]:
    for n in [edge + step for edge in (16, 32, 64, 128) for step in (-1, 0, 1)] + [257, 513]:
        note = "A last tile that is dropped, or filled with keys that get weight."
        yield both(f"tiles-{n}", "tiles", note, keys=n, **LOW)
    for n in 17, 33, 65, 129, 255, 256, 257, 512, 513:
        note = "A key at the edge of a tile or split that is dropped or counted twice."
        yield attention(
            f"tiles-1x{n}", "tiles", note, BOTH_SIZES, keys=n, queries=1, **SEEN | {"values": "markers"}
        )
    for scores in "rising", "falling", "spike":
        note = "Earlier tiles that are not rescaled when the running maximum changes."
        yield attention(
            f"tiles-{scores}", "tiles", note, USUAL, keys=300, queries=2, scores=scores, values="shifted"
        )
        yield attention(f"tiles-{scores}-causal", "tiles", note, keys=131, causal=True, scores=scores)
    note = "Queries past the first few tiles that are skipped."
    yield attention("tiles-1025x5", "tiles", note, queries=1025, keys=5)
    for width in 1, 3, 16, 24, 32, 40, 59, 64, 72, 80, 96, 128, 160, 192, 256:
        note = "Channels past a multiple of the vector size that are dropped, or a scale from a padded width."
        yield attention(f"width-{width}", "widths", note, BOTH_SIZES, width=width, keys=3, scores="sparse")
        yield attention(f"width-{width}-causal", "widths", note, width=width, keys=3, causal=True)
    marked = SEEN | {"values": "markers"}
    note = "A path for long contexts that drops keys, or merges its splits with the wrong weights."
    for keys in 1025, 4097, 8193:
        yield attention(f"long-{keys}", "long", note, BOTH_SIZES, **marked, keys=keys, queries=1)
    yield attention("long-rising", "long", note, keys=2051, queries=2, scores="rising", values="shifted")
    note = "A path for long contexts that mixes up samples or heads, or loses an option."
    long = {"keys": 1025, "queries": 1, "values": "one_hot"}
    yield attention("long-groups", "long", note, **long, batch=2, kv_heads=2, group=2)
    yield attention("long-scale", "long", note, **long, scale=1.0)
    yield attention("long-softcap", "long", note, **long, softcap=1.0)
    yield attention("long-mask", "long", note, **long, mask="random")
    yield attention("long-bias", "long", note, **long, bias="normal")
    yield cornered("long-window", "long", note, **long, causal=True, window=(40, 0))
    note = "Positions that are counted in a 16-bit float, which stops being exact."
    yield attention("long-causal-300", "long", note, ("bfloat16",), **marked, keys=300, causal=True)
    yield attention("long-causal-2051", "long", note, ("float16",), **marked, keys=2051, causal=True)
    late = {"keys": 4099, "queries": 4, "causal": True, "window": (2, 0), "corner": "bottom_right"}
    yield attention("long-window-4099", "long", note, USUAL[1:], **SEEN, **late)


def whole_tiles() -> Iterator[Iterable[Recipe]]:
    """For kernels that take only 16-bit inputs in whole tiles, and so none of the other cases."""
    half, tile = USUAL[1:], {"keys": 128, "width": 16}
    yield both(
        "whole-tile",
        "output",
        "A wrong default scale, or a causal edge that is off.",
        half,
        keys=128,
        width=64,
    )
    note = "Earlier tiles that are not rescaled when the running maximum changes."
    yield both(
        "whole-tiles-rising", "tiles", note, half, keys=256, width=16, scores="rising", values="one_hot"
    )
    note = "A causal edge that starts from the other corner, or skips the wrong tiles."
    yield cornered(
        "whole-tiles", "causal_edge", note, half, **SEEN, width=16, queries=128, keys=256, causal=True
    )
    for name, clause, note, fields in (
        ("heads", "output", "Samples and heads that are mixed up.", {"batch": 2, "kv_heads": 2}),
        ("groups", "grouping", "A query head that reads the wrong key head.", {"kv_heads": 2, "group": 2}),
        ("scale", "scale", "A scale that is ignored or applied twice.", {"scale": 0.6}),
        (
            "overflowing",
            "accuracy",
            "A softmax that does not subtract the maximum.",
            {"scores": "overflowing"},
        ),
        ("underflowing", "accuracy", "A running maximum that starts at 0.", {"scores": "underflowing"}),
    ):
        yield attention(f"whole-tile-{name}", clause, note, half, **tile | fields, causal=True)


def numerics() -> Iterator[Iterable[Recipe]]:
    for scores, note in {
        "overflowing": "A softmax that does not subtract the maximum.",
        "underflowing": "A running maximum that starts at 0, or an epsilon in the denominator.",
        "far_below": "A running maximum that starts at a finite number.",
        "far_above": "Scores that are clamped, or kept in a narrower dtype.",
        "large": "One maximum for several rows, or scores that are clamped.",
        "lopsided": "Queries or keys that are cast to a narrower range.",
        "tiny": "Small scores that are flushed or normalised.",
    }.items():
        yield both(f"scores-{dashed(scores)}", "accuracy", note, DTYPES, keys=9, scores=scores)
    for values in "large", "tiny":
        note = "Values that are cast to a narrower range."
        yield attention(f"values-{values}", "accuracy", note, DTYPES, keys=9, values=values)
    few_terms = {"keys": 2, "width": 2, "scores": "sparse"}
    note = "An intermediate in a coarser format, or a rough exponential. Short sums keep the bound tight."
    yield attention("few-terms", "accuracy", note, DTYPES, **few_terms, queries=67)
    yield both("few-terms-self", "accuracy", note, DTYPES, **few_terms | {"width": 8}, batch=8)
    yield attention("few-terms-bias", "accuracy", note, DTYPES, **few_terms, queries=67, bias="normal")
    yield attention("few-terms-scale", "accuracy", note, DTYPES, **few_terms, queries=67, scale=0.37)
    for width in 16, 128:
        note = "A scale that is slightly off, or a small weight that is flushed. One exact score is very low."
        exact = {"scores": "one_power_of_two", "values": "markers", "keys": 2, "width": width}
        yield attention(f"exact-score-{width}", "accuracy.scores", note, DTYPES, **exact)
    for scores in "tied", "tied_far":
        note = "Equal scores that get unequal weights, or a log-sum-exp that absorbs their number."
        yield both(dashed(scores), "accuracy.ties", note, DTYPES, keys=9, scores=scores)
    for scores in "normal", "negative", "far_below":
        note = "Weights that do not sum to one."
        yield both(
            f"constant-{dashed(scores)}", "row_sums", note, DTYPES, keys=9, scores=scores, values="constant"
        )
    long = {"keys": 8191, "queries": 1, "width": 1, "values": "constant"}
    for scores in "zero", "normal":
        note = "A sum that is accumulated in 16 bits, and stalls."
        yield attention(f"sums-{scores}", "accuracy.sums", note, USUAL, **long, scores=scores)
    note = "A row with no visible key that is NaN, or the mean of the values."
    for encoding in "bool", "infinite":
        empty = {"mask": "empty_rows", "mask_encoding": encoding, "values": "shifted", "keys": 5}
        yield attention(f"empty-rows-{encoding}", "empty_rows", note, USUAL, **empty)
    yield attention(
        "empty-rows-causal", "empty_rows", note, corner="bottom_right", causal=True, queries=9, keys=5
    )
    note = "A float16 intermediate that overflows, though the answer fits. Any finite output passes."
    half, small = ("float16",), {"keys": 5, "width": 16}
    yield attention("overflow-scores", "accuracy.overflow", note, half, **small, scores="beyond_float16")
    yield attention(
        "overflow-values",
        "accuracy.overflow",
        note,
        half,
        **small,
        scores="zero",
        values="near_float16_limit",
    )
