"""What a loss says about itself: that it is a sigmoid loss, and that its temperature is a logarithm."""

import math
from typing import Any

from torch import Tensor

from attnspec.core.reasons import Reason, by_declaration
from attnspec.infer.declarations import name_of, named_as
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.siglip.signature import Slot

PUBLISHED_STARTS = {
    "ln 10, where SigLIP starts": math.log(10),
    "ln(1/0.07), where CLIP starts": -math.log(0.07),
}
FOUR_DECIMALS = 1e-4  # transformers writes CLIP's start as 2.6592


def calls_itself_sigmoid(thing: Any) -> bool:
    return bool(named_as(thing, "sigmoid")) or "siglip" in "".join(words_of(name_of(thing)))


def promise_of_a_logarithm(slot: Slot, function: Any) -> Reason | None:
    """`logit_scale` and `temperature` promise nothing: each is in use for both t and ln t."""
    if slot.word in names("log_temperature"):
        return by_declaration(
            f"its {'attribute' if slot.owned and not slot.learnable else 'parameter'} {slot.name}"
        )
    start = slot.value_in(function)
    if isinstance(start, Tensor) and start.numel() == 1 and not start.is_meta:
        start = start.item()
    for words, value in PUBLISHED_STARTS.items():
        if isinstance(start, float) and abs(start - value) < FOUR_DECIMALS:
            return by_declaration(f"its starting value {slot.name} = {start:.4f} ({words})")
    return None
