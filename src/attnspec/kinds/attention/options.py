"""All that a call of attention can ask for. Cases, signatures, probing, laws and diagnosis read this table.

A new option needs its row here, its names in the vocabulary, a field in `AttentionCase` and in `Inputs`,
and its line in the oracle.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from attnspec.infer.vocabulary import names
from attnspec.kinds.attention import spelling, values

if TYPE_CHECKING:
    from attnspec.kinds.attention.cases import AttentionCase

Changes = Mapping[str, Any]  # to the fields of a case
Probe = Changes | Callable[["AttentionCase"], Changes]


@dataclass(frozen=True)
class Feature:
    """Something that a subject may refuse."""

    name: str
    holds: Callable[["AttentionCase"], object]
    fields: tuple[str, ...]  # of the case, which cause it
    probes: Sequence[Probe] = ()  # the ways to ask for it, the most usual first
    implies: tuple[str, ...] = ()  # features without which it cannot be had


@dataclass(frozen=True, kw_only=True)
class Option(Feature):
    """A feature that has a value. The first of its `fields` holds that value."""

    words: str  # in a diagnosis
    clause: str  # which judges it
    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each with its names
    parts: Sequence[Feature] = ()  # finer features, which a subject may refuse and keep the rest
    nearby: Callable[["AttentionCase"], list[Changes]] | None = None  # where to go from a refused part
    make: Callable[["AttentionCase"], Any] | None = None  # its field of `Inputs`, if that has its name
    spell: spelling.Spell | None = None  # its arguments by role, if they are not just that field
    neutral: Changes | None = None  # what changes nothing, for a subject that cannot do without it
    off: tuple[object, ...] = ()  # defaults that mean "off", and are left alone
    certain: bool = False  # there is one way to pass it
    hides: bool = False  # it decides which keys are visible
    among_others: Sequence[Any] = ()  # its values in laws that mix options
    alone: Changes | None = None  # the axes of a law of its own against the oracle

    @property
    def field(self) -> str:
        return self.fields[0]


def named(*roles: str) -> dict[str, tuple[str, ...]]:
    return {role: names(role) for role in roles}


def rectangle(case: "AttentionCase") -> Changes:
    """Fewer queries than keys, in sizes that suit any tile that the case's own do."""
    return {"queries": case.rows, "keys": case.keys if case.rows < case.keys else 2 * case.keys}


def upright(case: "AttentionCase") -> Changes:
    return {"queries": rectangle(case)["keys"], "keys": case.rows}


def full_cache(case: "AttentionCase") -> Changes:
    sizes = rectangle(case)
    return {**sizes, "offset": sizes["keys"] - sizes["queries"], "causal": True}


def past_the_keys(case: "AttentionCase") -> int:
    """How far the last query stands beyond the last key."""
    return (case.offset or 0) + case.rows - case.keys


def other_width(case: "AttentionCase") -> Changes:
    return {"value_width": case.width * 2 if case.width < 128 else case.width // 2}


def window_shape(case: "AttentionCase") -> str:
    left, right = case.window or (None, None)
    if left is None:
        return "right_window"
    if left == 0:
        return "zero_window"
    return {None: "left_window", 0: "past_window", left: "symmetric_window"}.get(right, "uneven_window")


def window_part(shape: str, window: tuple[int | None, int | None]) -> Feature:
    return Feature(shape, lambda c: window_shape(c) == shape, ("window",), [{"window": window}])


def other_windows(case: "AttentionCase") -> list[Changes]:
    size = next(filter(None, case.window or ()), 1)
    return [{"window": window} for window in ((size, 0), (size, None), (size, size), (None, size))]


def may_have_short_keys(case: "AttentionCase") -> bool:
    if case.lengths == "full" or case.long_keys:
        return case.rows > case.keys
    return case.lengths != "both" or case.rows != case.keys


def encoding_part(name: str, *encodings: str) -> Feature:
    probe = {"mask": "random", "mask_encoding": encodings[0]}
    return Feature(name, lambda c: c.mask_encoding in encodings, ("mask_encoding", "mask"), [probe])


SIZES = ("queries", "keys")
# When a subject refuses two features together, the later one gives way.
TABLE: list[Feature] = [
    Feature("non_causal", lambda c: not c.causal, ("causal",), [{"causal": False}]),
    Option(
        "causal",
        lambda c: c.causal,
        ("causal",),
        [{"causal": True}],
        words="the causal rule",
        clause="attention.causal_edge",
        roles={"causal": names("causal", "causal_mask")},
        make=lambda c: c.causal,
        spell=spelling.causal,
        certain=True,
    ),
    Feature("batches", lambda c: c.batch > 1, ("batch",)),
    Feature("heads", lambda c: c.kv_heads > 1, ("kv_heads",)),
    Option(
        "gqa",
        lambda c: c.group > 1,
        ("group",),
        [{"kv_heads": 1, "group": 4}],
        implies=("kv_groups",),  # one key head that merely broadcasts is not enough
        words="grouped heads",
        clause="attention.grouping",
        roles=named("gqa", "kv_heads"),
        parts=[
            Feature(
                "kv_groups", lambda c: c.kv_heads > 1, ("kv_heads", "group"), [{"kv_heads": 2, "group": 2}]
            )
        ],
    ),
    Feature("equal_lengths", lambda c: c.rows == c.keys, SIZES),
    Feature("cross", lambda c: c.rows != c.keys, SIZES),
    Feature("more_keys", lambda c: c.rows < c.keys, SIZES, [rectangle, {"queries": 1}], ("cross",)),
    Feature("chunk", lambda c: 1 < c.rows < c.keys, SIZES, [rectangle], ("more_keys", "cross")),
    Feature("more_queries", lambda c: c.rows > c.keys, SIZES, [upright], ("cross",)),
    Feature("value_width", lambda c: c.channels != c.width, ("value_width",), [other_width]),
    Option(
        "backward",
        lambda c: c.grad and c.wrt,
        ("grad",),
        [{"grad": "q k v"}],
        words="gradients required",
        clause="attention.gradients",
        certain=True,
    ),
    Option(
        "scale",
        lambda c: c.scale is not None,
        ("scale",),
        [{"scale": 0.37}],
        words="an explicit scale",
        clause="attention.scale",
        roles=named("scale"),
        parts=[Feature("nonpositive_scale", lambda c: (c.scale or 0) <= 0, ("scale",), [{"scale": 0.0}])],
        make=lambda c: c.scale,
        off=(None,),  # its own default scale is under test
        certain=True,
        among_others=[0.37, -0.6],
    ),
    Option(
        "softcap",
        lambda c: c.softcap,
        ("softcap",),
        [{"softcap": 2.0}],
        words="a cap",
        clause="attention.softcap",
        roles=named("softcap"),
        make=lambda c: c.softcap,
        neutral={"softcap": 50.0},
        off=(None, 0),
        certain=True,
        among_others=[2.0, 30.0],
        alone={"softcap": [1.0, 5.0, 50.0], "scores": ["integers", "sharp"]},
    ),
    Option(
        "sinks",
        lambda c: c.sinks,
        ("sinks",),
        [{"sinks": "normal"}],
        words="sinks",
        clause="attention.sinks",
        roles=named("sinks"),
        make=values.sinks,
        neutral={"sinks": "negligible"},
        among_others=["normal"],
        alone={"sinks": ["normal", "dominant", "negligible"]},
    ),
    Feature("no_offset", lambda c: c.offset is None, ("offset",)),
    Option(
        "offset",
        lambda c: c.offset is not None,
        ("offset",),
        [full_cache],
        words="an offset",
        clause="attention.offset",
        roles=named("offset"),
        parts=[
            Feature(
                "spare_keys",
                lambda c: past_the_keys(c) < 0,
                ("offset", *SIZES),
                [lambda c: {**full_cache(c), "offset": 1}],
            ),
            Feature(
                "overhang",
                lambda c: past_the_keys(c) > 0,
                ("offset", *SIZES),
                [{"offset": 1, "causal": True}],
            ),
            Feature(
                "negative_offset",
                lambda c: (c.offset or 0) < 0,
                ("offset",),
                [{"offset": -1, "causal": True}],
            ),
        ],
        nearby=lambda c: [{"offset": c.keys - c.rows}],
        make=lambda c: c.offset,
        off=(None, 0),
        hides=True,
        among_others=[3],
    ),
    Option(
        "window",
        lambda c: c.window,
        ("window",),
        words="a window",
        clause="attention.window",
        roles=named("window", "window_left", "window_right"),
        parts=[
            window_part("symmetric_window", (2, 2)),
            window_part("past_window", (2, 0)),
            window_part("left_window", (2, None)),
            window_part("right_window", (None, 2)),
            window_part("uneven_window", (1, 3)),
            window_part("zero_window", (0, 0)),
        ],
        nearby=other_windows,
        make=lambda c: c.window,
        spell=spelling.window,
        neutral={"window": (20_000, 20_000)},
        off=(None, -1, 0, (-1, -1), (None, None)),
        hides=True,
        among_others=[(1, 0), (2, 5), (16, 16), (40, 0)],
    ),
    Option(
        "lengths",
        lambda c: c.lengths,
        ("lengths",),
        [{"lengths": "keys"}, lambda c: {**rectangle(c), "lengths": "keys", "long_keys": True}],
        words="per-sample lengths",
        clause="attention.lengths",
        roles=named("key_lengths", "query_starts", "query_lengths", "key_starts"),
        parts=[
            Feature("query_lengths", lambda c: c.lengths == "both", ("lengths",), [{"lengths": "both"}]),
            Feature("short_keys", may_have_short_keys, ("lengths", *SIZES), [{"lengths": "keys"}]),
            Feature(
                "empty_sequences",
                lambda c: c.lengths == "some_empty" and not c.long_keys,
                ("lengths",),
                [{"lengths": "some_empty"}],
            ),
        ],
        nearby=lambda c: [{"long_keys": True}] * (c.lengths != "some_empty"),
        spell=spelling.lengths,
        neutral={"lengths": "full"},
        hides=True,
        among_others=["keys", "both"],
    ),
    Option(
        "padding",
        lambda c: c.padding,
        ("padding",),
        [{"padding": "right"}],
        words="padding",
        clause="attention.padding",
        roles=named("padding"),
        make=values.padding,
        spell=spelling.padding,
        neutral={"padding": "all"},
        hides=True,
        among_others=["left", "right"],
    ),
    Option(
        "dropout",
        lambda c: c.dropout,
        ("dropout",),
        [{"dropout": 0.5}],
        words="dropout",
        clause="attention.dropout",
        roles=named("dropout"),
        make=lambda c: c.dropout,
        spell=spelling.dropout,
        off=(None,),
    ),
    Option(
        "eval",
        lambda c: not c.training,
        ("training",),
        [{"training": False}],
        implies=("dropout",),
        words="training off",
        clause="attention.dropout_off",
        roles=named("training"),
        certain=True,
    ),
    Option(
        "weights",
        lambda c: "weights" in c.returns,
        ("returns",),
        [{"returns": "weights"}],
        words="weights asked for",
        clause="attention.weights",
        roles=named("weights"),
        certain=True,
    ),
    Option(
        "lse",
        lambda c: "lse" in c.returns,
        ("returns",),
        [{"returns": "lse"}],
        words="lse asked for",
        clause="attention.lse",
        roles=named("lse"),
        certain=True,
    ),
    Option(
        "bias",
        lambda c: c.bias,
        ("bias",),
        [{"bias": "normal"}],
        words="a bias",
        clause="attention.bias",
        roles=named("bias"),
        parts=[
            Feature(
                "bias_backward",
                lambda c: "bias" in c.wrt,
                ("grad", "bias"),
                [{"bias": "normal", "grad": "all"}],
                ("backward",),
            )
        ],
        make=values.bias,
        spell=spelling.bias,
        neutral={"bias": "zero"},
        among_others=["normal", "slopes"],
    ),
    Option(
        "mask",
        lambda c: c.mask,
        ("mask",),
        words="a mask",
        clause="attention.mask",
        roles=named("mask"),
        parts=[
            encoding_part("bool_mask", "bool"),
            encoding_part("number_mask", "number"),
            encoding_part("additive_mask", "infinite", "lowest"),
        ],
        make=lambda c: None if c.additive_mask else values.mask(c, c.mask, c.mask_axes),
        spell=spelling.mask,
        neutral={"mask": "all"},
        hides=True,
        among_others=["random", "all", "left", "right", "one", "blocks"],
    ),
    Option(
        "float32_bias",
        lambda c: c.float32_bias and (c.bias or c.additive_mask) and c.dtype != "float32",
        ("float32_bias",),
        [{"bias": "normal", "float32_bias": True}],
        implies=("bias",),
        words="a float32 bias",
        clause="attention.bias",
    ),
    Option(
        "strides",
        lambda c: c.strides,
        ("strides",),
        [{"strides": "all padded"}],
        words="unusual strides",
        clause="attention.strides",
        parts=[
            Feature(
                "inner_strides",
                lambda c: str(c.strides).endswith(("transposed", "sliced")),
                ("strides",),
                [{"strides": "all sliced"}],
            )
        ],
    ),
]
OPTIONS = {row.name: row for row in TABLE if isinstance(row, Option)}
PARTS = {part.name: (part, option) for option in OPTIONS.values() for part in option.parts}
IMPLIES = {row.name: row.implies for row in TABLE} | {
    name: (option.name, *option.implies, *part.implies) for name, (part, option) in PARTS.items()
}
ROLES = {role: known for option in OPTIONS.values() for role, known in option.roles.items()}
