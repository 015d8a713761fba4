"""The recipe for an attention call, and the values that each of its fields may take."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from attnspec.core.cases import Axes, Case, Features, Space, space
from attnspec.core.options import DTYPES
from attnspec.kinds.attention import values
from attnspec.kinds.attention.inputs import Form, Inputs, Window
from attnspec.kinds.attention.options import OPTIONS, TABLE, Option

TILE_EDGES = [2**power + step for power in range(3, 14) for step in (-1, 0, 1)]
LENGTHS = sorted(
    [1, 2, 3, 4, 5, 6, 12, 24, 48, 70, 100, 130, 200, 300, 384, 700, 1500, 2051, 3000, *TILE_EDGES]
)
CONTEXT = 131_072  # the length at which a deep audit checks chosen rows
WIDTHS = [1, 2, 3, 4, 5, 8, 16, 24, 32, 40, 48, 59, 64, 72, 80, 96, 111, 128, 160, 192, 256]
# A letter is an axis at full size, and 1 an axis that broadcasts.
BROADCASTS = ["BHLS", "B1LS", "11LS", "B11S", "1HLS", "1H1S", "BH1S", "111S", "B1L1", "LS", "HLS", "1S", "S"]
PER_SAMPLE = {"BS": "LS", "BLS": "HLS"}  # what a subject may mean instead, when it refuses the broadcast
MASK_AXES = [*BROADCASTS, *PER_SAMPLE]
MASKS = list(OPTIONS["mask"].among_others)
MASK_ENCODINGS = ["bool", "number", "infinite", "lowest"]
BIASES = ["integers", "normal", "slopes", "steep", "far_below"]
WINDOWS = [(1, 0), (0, 0), (1, 1), (2, 5), (3, None), (None, 2), (16, 16), (31, 0), (64, 3), (100, 0)]
OFFSETS = [0, 1, 3, 40, -1]
SHAPE = ("dtype", "batch", "kv_heads", "group", "queries", "keys", "width", "value_width")
# Those with 7 tokens are free, since probing compiles them. A backward pass costs most, so it has fewest.
BACKWARD_SHAPES = [
    ("float32", 2, 3, 1, None, 7, 8, None),
    ("float32", 2, 2, 2, 3, 17, 3, 24),
    ("float16", 1, 1, 2, 67, 257, 160, None),
]
DROPOUT_SHAPE = ("float32", 2, 2, 1, None, 64, 64, None)  # a channel for each key
FORWARD_SHAPES = [
    ("float16", 2, 3, 1, None, 7, 8, None),
    ("bfloat16", 2, 3, 1, None, 7, 8, None),
    ("float32", 2, 3, 1, 7, 5, 8, None),
    ("bfloat16", 1, 2, 2, None, 130, 16, None),
    ("float32", 2, 2, 2, 1, 4097, 16, None),
]


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    kind: ClassVar[str] = "attention"
    ladders: ClassVar[Axes] = {
        "keys": tuple(LENGTHS),
        "queries": (1, None, *LENGTHS[1:]),
        "batch": (1, 2, 3),
        "kv_heads": (1, 2, 3),
        "group": (1, 2, 3),
        "width": tuple(WIDTHS),
        "value_width": (None, *WIDTHS),
    }
    value_fields: ClassVar = ("scores", "values", "mask", "bias", "padding", "sinks")

    batch: int = 1
    kv_heads: int = 1
    group: int = 1  # query heads for each key and value head
    queries: int | None = None  # None: as many as keys
    keys: int = 1
    width: int = 1
    value_width: int | None = None  # None: the same as width
    axes: int = 4
    scores: str = "integers"  # a recipe in `values.queries_and_keys`
    values: str = "integers"  # a recipe in `values.values`
    scale: float | None = None
    softcap: float | None = None
    sinks: str | None = None
    bias: str | None = None
    bias_axes: str = "BHLS"  # also those of a mask that is encoded as a bias
    float32_bias: bool = False
    mask: str | None = None
    mask_axes: str = "BHLS"
    mask_encoding: str = "bool"
    padding: str | None = None
    lengths: str | None = None  # "full", "some_empty", or what is ragged: "keys", "both"
    long_keys: bool = False  # no sample has fewer keys than queries
    causal: bool = False
    offset: int | None = None
    window: Window | None = None
    dropout: float = 0.0
    training: bool = True
    returns: str = ""  # "weights", "lse" or both
    grad: str = ""  # the inputs to differentiate, or "all"
    strides: str | None = None

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def rows(self) -> int:
        return self.queries or self.keys

    @property
    def channels(self) -> int:
        return self.value_width or self.width

    @property
    def additive_mask(self) -> bool:
        return self.mask is not None and self.mask_encoding in ("infinite", "lowest")

    @property
    def wrt(self) -> tuple[str, ...]:
        present = ["q", "k", "v", *["bias"] * bool(self.bias), *["sinks"] * bool(self.sinks)]
        return tuple(name for name in present if self.grad == "all" or name in self.grad.split())

    def features(self) -> Features:
        found: Features = {self.dtype: ("dtype",)}
        for row in TABLE:
            if row.holds(self):
                found[row.name] = row.fields
                if isinstance(row, Option):
                    found |= {part.name: part.fields for part in row.parts if part.holds(self)}
        if self.mask and not self.additive_mask:
            found[f"mask_{self.mask_axes}"] = ("mask_axes", "mask_encoding", "mask")
        if self.bias or self.additive_mask:
            found[f"bias_{self.bias_axes}"] = ("bias_axes", "bias", "mask_encoding", "mask")
        if self.axes < 4:
            found[f"{self.axes}_axes"] = ("axes",)
        return found

    def work(self) -> int:
        each_head = self.rows * self.keys + (self.rows + self.keys) * (self.width + self.channels) // 4
        return self.batch * self.heads * (each_head + 1)

    def within(self, work: int) -> Self:
        """Lengths and widths are what a law chose, so only the numbers of samples and heads give way."""
        case = self
        if case.work() > work:
            order = self.random("trim").sample(["batch", "kv_heads", "group"], 3)
            for name, most in [(name, most) for most in (2, 1) for name in order]:
                if case.work() > work:
                    case = case.but(**{name: min(most, getattr(case, name))})
        return case

    def shared_shapes(self) -> list[dict[str, Any]]:
        rows = BACKWARD_SHAPES if self.grad else BACKWARD_SHAPES + FORWARD_SHAPES
        return [dict(zip(SHAPE, row, strict=True)) for row in rows + [DROPOUT_SHAPE] * bool(self.dropout)]

    def size(self, name: str) -> int:
        return {"queries": self.rows, "value_width": self.channels}.get(name) or super().size(name)

    def inputs(self) -> Inputs:
        q, k = values.queries_and_keys(self)
        query_lengths, key_lengths = values.lengths(self)
        inputs = Inputs(
            q=q,
            k=k,
            v=values.values(self),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            **{name: option.make(self) for name, option in OPTIONS.items() if option.make},
            form=Form(
                axes=self.axes,
                mask_encoding=self.mask_encoding,
                mask_axes=self.mask_axes,
                bias_axes=self.bias_axes,
                bias_is_mask=self.additive_mask and self.bias is None,
                strides=self.strides,
                returns=tuple(self.returns.split()),
                wrt=self.wrt,
                training=self.training,
                seed=self.seed,
            ),
        )
        return values.with_repeated_samples(inputs)


# What every law varies unless it says otherwise.
SHAPES: dict[str, Any] = {
    "dtype": list(DTYPES),
    "batch": [1, 2, 3],
    "kv_heads": [1, 2, 3],
    "group": [1, 2, 4],
    "keys": [1, 2, 5, 17, 33, 70, 130],
    "queries": [1, None, 3, 19, 67],
    "width": [1, 3, 8, 16, 64],
    "value_width": [None, 5, 24],
    "scores": ["integers", "normal", "sparse", "sharp"],
    "values": ["integers", "normal", "one_hot", "shifted"],
    "causal": [False, True],
    "mask_encoding": MASK_ENCODINGS,
    "mask_axes": MASK_AXES,
    "bias_axes": MASK_AXES,
}
# Groups of axes for a law to add: `attention_cases(**HIDING)`.
MIXED = [option for option in OPTIONS.values() if option.among_others]
HIDING: dict[str, Any] = {
    option.field: [None, *option.among_others] for option in MIXED[::-1] if option.hides
}
SCORING: dict[str, Any] = {option.field: [None, *option.among_others] for option in MIXED if not option.hides}
# With q = 0 and one-hot values, the output spells out which keys a query sees, whatever the scale.
VISIBILITY: dict[str, Any] = {"scores": "zero", "values": ["one_hot", "markers"], "width": [4, 16, 64]}
# These say how a mask is given. They are varied only when asked for; otherwise they serve to fit limits.
ENCODINGS: dict[str, Any] = {name: SHAPES[name] for name in ("mask_encoding", "mask_axes", "bias_axes")}


def attention_cases(**choices: Any) -> Space:
    """The cases for a law. Each keyword is a field of `AttentionCase` or of `Space`."""
    spare = {name: values for name, values in ENCODINGS.items() if name not in choices}
    return space(AttentionCase, SHAPES, spare=tuple(spare), **choices)
