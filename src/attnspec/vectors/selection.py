"""Which cases a port can run. Nothing here imports torch."""

from collections.abc import Collection
from dataclasses import dataclass

from attnspec.core.options import DTYPES, require_one_of

KINDS = ("attention", "siglip")
FEATURES = {
    "causal": "the causal rule",
    "non_causal": "attention without the causal rule",
    "cross": "unequal numbers of queries and keys",
    "more_queries": "more queries than keys",
    "top_left": "offsets of 0, though queries and keys differ in number",
    "bottom_right": "offsets that put each sample's last query at its last key, and are not all 0",
    "offset": "offsets that are at neither corner",
    "window": "a window",
    "gqa": "fewer key and value heads than query heads",
    "value_width": "values of another width than the keys",
    "scale": "an explicit scale",
    "nonpositive_scale": "a scale of zero or less",
    "softcap": "a cap on the scores",
    "sinks": "a sink for each head",
    "bias": "a bias with finite values other than 0",
    "float32_bias": "a float32 bias beside inputs of another dtype",
    "additive_mask": "a bias that hides keys with -inf or the dtype's lowest number",
    "mask": "a boolean mask",
    "padding": "a boolean mask of real keys for each sample",
    "lengths": "a number of keys for each sample",
    "query_lengths": "a number of queries for each sample",
    "empty_sequences": "a sample with no keys",
    "odd_sizes": "a length that is no multiple of 128, or a head width other than 16, 32, 64 or 128",
    "long": "more than 1,024 queries, keys or pairs",
    "weights": "returning the weights",
    "lse": "returning the log-sum-exp",
    "backward": "gradients",
    "normalises": "a SigLIP loss that normalises its rows",
    "unit_rows": "a SigLIP loss that takes its rows as they are",
    "log_temperature": "a SigLIP loss that is given ln t",
    "linear_temperature": "a SigLIP loss that is given t",
    "float32_scalars": "a float32 temperature and bias beside 16-bit rows",
}
PLAIN = ("non_causal", "odd_sizes")  # nobody would think to list these, so only `without` removes them


@dataclass(frozen=True, kw_only=True)
class Selection:
    kinds: Collection[str] = KINDS
    dtypes: Collection[str] = DTYPES
    only: Collection[str] = tuple(FEATURES)  # all that the port has
    without: Collection[str] = ()

    def __post_init__(self) -> None:
        for what, given, choices in (
            ("kind", self.kinds, KINDS),
            ("dtype", self.dtypes, DTYPES),
            ("feature", (*self.only, *self.without), FEATURES),
        ):
            for name in given:
                require_one_of(what, name, choices)

    def has(self, features: Collection[str]) -> bool:
        return {*self.only, *PLAIN}.difference(self.without).issuperset(features)
