"""From the fields that declare a scheme, in any library's spelling, to each turn that they may mean."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attnspec.infer.declarations import NUMBERS, Declaration
from attnspec.infer.rotary import schemes
from attnspec.infer.vocabulary import names

Turn = tuple[Tensor, float]  # frequencies and gain


class UnknownScheme(Exception):
    """The declarations name no formula that is known here, or leave out one of its numbers."""


@dataclass(frozen=True)
class Sizes:
    turned: int
    head_width: int
    positions: int
    is_rounded_up: bool  # from an odd declared width, which may stay in the exponent


@dataclass(frozen=True)
class Scaling:
    type: str = "default"
    fields: Mapping[str, Any] = field(default_factory=dict)
    said: Declaration | None = None
    model: Mapping[str, Any] = field(default_factory=dict)  # the fields around, for the lengths of contexts

    def numbers(self, concept: str) -> list[Any]:
        found = (fields.get(name) for fields in (self.fields, self.model) for name in names(concept))
        return list(dict.fromkeys(value for value in found if is_positive(value)))

    def number(self, concept: str, default: float | None = None) -> Any:
        found = (self.fields.get(name) for name in names(concept))
        if (value := next(filter(is_positive, found), default)) is None:
            raise UnknownScheme
        return value

    @property
    def contexts(self) -> list[int]:
        """The length that it was trained on."""
        found = self.numbers("original_context") or self.numbers("fallback_context")
        if not found or min(found) <= 1:
            raise UnknownScheme
        return found

    def factor(self, context: int) -> float:
        longest = self.numbers("longest_context")
        return float(self.number("rotary_factor", longest[0] / context if longest else None))

    @property
    def is_of_transformers(self) -> bool:
        """Then the words have one meaning, the one that the library documents."""
        return "model_type" in self.model

    def turns(self, base: float, sizes: Sizes) -> Iterator[Turn]:
        if self.type not in SCHEMES or (sizes.is_rounded_up and self.type != "default"):
            raise UnknownScheme
        return SCHEMES[self.type][1](self, base, sizes)

    def words(self, base: float) -> str:
        factor = self.number("rotary_factor", 1) if self.type != "default" else 1
        return f"{SCHEMES[self.type][0]}, base {base:.10g}" + (f", factor {factor:g}" if factor != 1 else "")


def is_positive(value: object) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool) and 0 < value < math.inf


def plain(_: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    yield schemes.plain(base, sizes.turned), 1.0
    if sizes.is_rounded_up:
        yield schemes.plain(base, sizes.turned - 1), 1.0


def linear(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    yield schemes.linear(base, sizes.turned, scaling.number("rotary_factor")), 1.0


def proportional(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    yield schemes.proportional(base, sizes.turned, sizes.head_width, scaling.number("rotary_factor", 1)), 1.0


def dynamic(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    if is_positive(scaling.fields.get("alpha")):  # Hunyuan's stretch is fixed
        yield schemes.ntk(base, sizes.turned, scaling.fields["alpha"]), 1.0
        return
    contexts = scaling.numbers("longest_context")
    if not scaling.is_of_transformers or not contexts:
        contexts = [*scaling.numbers("original_context"), *contexts] or scaling.contexts
    for context in contexts:
        factor = scaling.number("rotary_factor")
        yield schemes.dynamic(base, sizes.turned, factor, context, sizes.positions), 1.0


def llama3(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    fast, slow = scaling.number("llama3_fast", 4), scaling.number("llama3_slow", 1)
    for context in scaling.contexts:
        yield schemes.llama3(base, sizes.turned, scaling.number("rotary_factor"), context, fast, slow), 1.0


def metas_llama(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    """`use_scaled_rope` leaves the numbers in the code: 8 for Llama 3.1, 32 for 3.2 and 16 for 4."""
    fast = scaling.number("llama3_fast", 4)
    for factor in scaling.numbers("rotary_factor") or (8, 32, 16):
        yield (
            schemes.llama3(base, sizes.turned, factor, scaling.number("original_context", 8192), fast, 1),
            1.0,
        )


def yarn(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    fast, slow = scaling.number("yarn_fast", 32), scaling.number("yarn_slow", 1)
    truncate = scaling.fields.get("truncate", True if scaling.is_of_transformers else None)
    for context in scaling.contexts:
        numbers = (base, sizes.turned, factor := scaling.factor(context), context, fast, slow)
        if truncate is None:
            ramps = [schemes.yarn(*numbers, truncate=cut) for cut in (True, False)] + [
                schemes.llama3(*numbers)
            ]
        else:
            ramps = [schemes.yarn(*numbers, truncate=bool(truncate))]
        yield from ((ramp, gain) for ramp in ramps for gain in yarn_gains(scaling, factor))
        if "original_seq_len" in scaling.fields and scaling.number("longest_context", context) <= context:
            yield from plain(scaling, base, sizes)  # DeepSeek's code scales only a model built for more


def yarn_gains(scaling: Scaling, factor: float) -> list[float]:
    if scaling.numbers("rotary_gain"):
        return [float(scaling.numbers("rotary_gain")[0])]
    mscale, whole = (scaling.number(concept, 0) for concept in ("yarn_turned_mscale", "yarn_mscale"))
    ratio = schemes.yarn_gain(factor, mscale or 1) / schemes.yarn_gain(factor, whole)
    if mscale and whole:
        return [ratio]
    # Libraries differ on what one of the two means without the other.
    gains = [schemes.yarn_gain(factor), ratio, schemes.yarn_gain(factor, whole or 1)]
    if not any(name in scaling.fields for name in names("rotary_type")) and "ntk_beta" not in scaling.fields:
        gains += [1.0, mscale or 1.0]  # it may go into the scale of the scores, or `mscale` may be the gain
    return gains


def longrope(scaling: Scaling, base: float, sizes: Sizes) -> Iterator[Turn]:
    for context in scaling.contexts:
        reach = "long" if sizes.positions > context else "short"
        factors = scaling.fields.get(f"{reach}_factor")
        if not isinstance(factors, list | tuple) or 2 * len(factors) != sizes.turned:
            raise UnknownScheme
        if not all(map(is_positive, factors)):
            raise UnknownScheme
        stated: list[Any] = [
            *filter(is_positive, [scaling.fields.get(f"{reach}_mscale")]),
            *scaling.numbers("rotary_gain"),
        ]
        # transformers 4 prefers the ratio of the two lengths to the factor, and 5 the factor to the ratio.
        ratios = [longest / context for longest in scaling.numbers("longest_context")]
        stretches = [] if stated else [scaling.factor(context), *ratios]
        for gain in stated[:1] or [schemes.longrope_gain(stretch, context) for stretch in stretches]:
            yield schemes.longrope(base, sizes.turned, factors), float(gain)


SCHEMES: dict[str, tuple[str, Callable[[Scaling, float, Sizes], Iterator[Turn]]]] = {
    "default": ("plain", plain),
    "mrope": ("plain", plain),  # its three axes coincide on text
    "linear": ("linear", linear),
    "proportional": ("proportional", proportional),
    "dynamic": ("dynamic NTK", dynamic),
    "llama3": ("Llama 3", llama3),
    "use_scaled_rope": ("Llama 3", metas_llama),
    "yarn": ("YaRN", yarn),
    "longrope": ("LongRoPE", longrope),
    "su": ("LongRoPE", longrope),
}
