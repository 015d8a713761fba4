"""The scale that a module owes, given the one that it uses and all that it declares."""

import math
import re
from dataclasses import dataclass
from itertools import combinations

from torch import nn

from attnspec.core.errors import Undecided
from attnspec.infer.declarations import Declaration, declarations, name_of
from attnspec.infer.signatures import REQUIRED, parameters_of
from attnspec.infer.vocabulary import has_word, names

# A pattern of class names → the family, and the power of the head width that is its scale.
# Each source is in transformers 5.27, under models/.
PUBLISHED = {
    r"T5(?![a-z]|Gemma)": ("T5", 0),  # T5Attention.__init__ in t5/modeling_t5.py
    r"SwitchTransformers|Pix2Struct|Pop2Piano|Udop": ("T5", 0),  # each is built on T5's attention
    r"GPTNeo(?!X)": ("GPT-Neo", 0),  # GPTNeoSelfAttention._attn in gpt_neo/modeling_gpt_neo.py
    r"Inkling": ("Inkling", -1),  # the attention's __init__ in inkling/modeling_inkling.py
}


@dataclass(frozen=True)
class Scale:
    value: float
    source: str  # reads in "it follows from ..."


def same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6)  # a scale may have passed through float32


def slips(heads: int, width: int) -> list[tuple[float, str]]:
    """The scales that people write by mistake, in words that follow "The scores are"."""
    return [
        ((heads * width) ** -0.5, "divided by √(model width), not √(head width)"),
        (1 / width, "divided by the head width, not by its square root"),
        (width**0.5, "multiplied by √(head width), not divided by it"),
        (1.0, "not scaled by 1/√(head width)"),
        (1 / (heads * width), "divided by the model width"),
        (heads**-0.5, "divided by √(head count), not √(head width)"),
    ]


class Scales:
    """What a module says about the scale of heads of one width."""

    def __init__(
        self, module: nn.Module, width: int, *, is_normed: bool = False, has_terms: bool = False
    ) -> None:
        self.is_normed = is_normed  # q and k
        self.has_terms = has_terms  # more are computed from the tokens, and added to the scores
        self.module, self.width, self.usual = module, width, width**-0.5
        self.known = names("scale", "held_scale", "held_divisor")
        self.attributes = [one for one in declarations(module, self.known, configs=False) if one.value > 0]
        self.arguments = {
            n: default for n, default in parameters_of(type(module).__init__).items() if n in self.known
        }

    def field(self, concept: str, *types: type) -> Declaration | None:
        return next(declarations(self.module, names(concept), types or (int, float)), None)

    def readings(self, declared: Declaration) -> list[float]:
        """It may be a factor or a divisor. The usual one may also be shared between q and k."""
        value = float(declared.value)
        is_usual = any(same(value, self.width**power) for power in (-0.5, 0.5, -0.25, 0.25))
        return [self.usual] * is_usual + [value, 1 / value]

    def promised(self) -> Scale | None:
        """By a config field that can mean nothing else."""
        if (gemma := self.field("scale_divisor_squared")) and gemma.value > 0:
            return Scale(gemma.value**-0.5, gemma.reason.text)
        if (granite := self.field("scale_multiplier")) and granite.value > 0:
            return Scale(granite.value, granite.reason.text)
        # Other designs carry YaRN's field along and leave it unused, but latent attention brought it in.
        if (whole := self.field("whole_head_width", int)) and whole.value == self.width and self.stretched():
            return self.stretched()
        switch, by_depth = self.field("scale_switch", bool), self.field("scale_by_depth", bool)
        scale = Scale(1.0, switch.reason.text) if switch and not switch.value else None  # GPT-2
        if by_depth and by_depth.value and (layer := self.field("layer_index", int)):
            return Scale((scale.value if scale else self.usual) / (layer.value + 1), by_depth.reason.text)
        return scale

    def stretched(self) -> Scale | None:
        """See yarn_apply_mscale in transformers' modeling_rope_utils.py."""
        mscale, factor = self.field("yarn_mscale"), self.field("yarn_factor")
        if not (mscale and mscale.value and factor and factor.value > 1):
            return None
        return Scale(self.usual * (0.1 * mscale.value * math.log(factor.value) + 1) ** 2, mscale.reason.text)

    def allowed(self) -> list[Scale]:
        found = []
        for pattern, (family, power) in PUBLISHED.items():
            if re.search(pattern, name_of(self.module)):
                found.append(Scale(float(self.width**power), f"the published design of {family}"))
        for one in self.attributes if self.is_normed else ():
            if one.value == 1:  # their gains then hold the scale
                found.append(Scale(1.0, f"{one.reason.text}, on normalised q and k"))
        for terms in (2, 3) if self.has_terms else ():  # DeBERTa: arXiv:2006.03654, section 3.1
            found.append(Scale((terms * self.width) ** -0.5, f"its {terms} terms for each score"))
        for one in declarations(self.module, names("whole_head_width"), (int,)):  # under absorbed projections
            found.append(Scale(max(one.value, 1) ** -0.5, one.reason.text))
        # A layer may keep a further factor for q or for k, under a name of its own.
        own = vars(self.module).items()
        gains = [
            (n, v) for n, v in own if type(v) is float and n not in self.known and has_word(n, "gain_word")
        ]
        for chosen in (*combinations(gains, 1), *combinations(gains, 2)):
            source = " and ".join(f"its attribute {name} = {value:.4g}" for name, value in chosen)
            found.append(Scale(self.usual * math.prod(value for _, value in chosen), source))
        if stretched := self.stretched():
            found.append(stretched)
        for field in declarations(self.module, self.known):
            if field.value > 0 and field not in self.attributes:
                found += [Scale(value, field.reason.text) for value in self.readings(field)]
        return found

    def candidates(self) -> list[float]:
        """Those that it may be using, the likeliest first."""
        promised = [scale.value] if (scale := self.promised()) else []
        held = [value for attribute in self.attributes for value in self.readings(attribute)]
        return list(dict.fromkeys([*promised, *held, *(scale.value for scale in self.allowed()), self.usual]))

    def owed(self, used: float, heads: int) -> tuple[Scale, str | None]:
        """The right scale, and the finding if `used` is another."""
        usual, override = Scale(self.usual, ""), f"if that is intended, pass --set scale={used:.9g}"
        if promised := self.promised() or self.ignored_argument(used):
            broken = f"It uses the scale {used:.4g}, but {promised.source} gives {promised.value:.4g}"
            return promised, None if same(used, promised.value) else f"{broken}; {override}."
        if excused := next((scale for scale in (usual, *self.allowed()) if same(scale.value, used)), None):
            return excused, None
        held = next((one for one in self.attributes if any(same(used, r) for r in self.readings(one))), None)
        slip = next((words for value, words in slips(heads, self.width) if same(value, used)), None)
        if held is None or any(same(self.usual, reading) for reading in self.readings(held)):
            words = slip or f"scaled by {used:.4g}, not by 1/√(head width)"
            return usual, f"The scores are {words}; {override}."
        for name, default in self.arguments.items():
            # With another default, a slip may as well be what the constructor falls back on.
            if not slip or default is REQUIRED or default == held.value:
                return Scale(used, f"its constructor's argument {name}"), None
        if slip and not self.arguments:
            return usual, f"The scores are {slip}, which {held.reason.text} does not excuse; {override}."
        raise Undecided(
            f"its scale is {used:.4g}, not 1/√(head width), and only {held.reason.text} says so; {override}"
        )

    def ignored_argument(self, used: float) -> Scale | None:
        """A scale that the constructor took and kept, if the scores follow no attribute."""
        if any(same(used, value) for one in self.attributes for value in self.readings(one)):
            return None
        kept = next((one for one in self.attributes if one.path in self.arguments), None)
        if kept is None or kept.value == 1:  # which may be a neutral gain on top of the usual scale
            return None
        return Scale(self.readings(kept)[0], kept.reason.text)
