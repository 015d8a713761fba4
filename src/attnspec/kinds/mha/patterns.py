"""Modules that the rules for sequences would wrong: those that pool their tokens, or see parts of a grid."""

import math

import torch
from torch import Tensor, nn

from attnspec.core.reasons import Reason, by_declaration, by_fit
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import LENGTHS, MhaCase
from attnspec.kinds.mha.kept import may_be_a_mask, may_be_keys
from attnspec.kinds.mha.leaks import LOUD, rewritten

MASKS = ("mask", "sample_mask", "bias")
NO_ROWS = "its output has no row for each token"
ACROSS_A_GRID = (nn.GroupNorm, nn.InstanceNorm2d, nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d)


def touched(subject: CalledModule, case: MhaCase, key: int) -> Tensor:
    """(L,): the outputs that change in any bit with one token."""
    scene, where = subject.scene(case), (torch.arange(case.length) == key)[None]
    before = subject(case, scene)
    after = (subject(case, rewritten(subject, case, scene, where, gain)) for gain in (1, LOUD, -LOUD))
    return torch.stack([(output != before).any(-1)[0] for output in after]).any(0)


def at_longest(subject: CalledModule, case: MhaCase) -> MhaCase:
    """Where a window is least likely to cover everything."""
    return subject.adapt(case.but(length=subject.limits.sizes.get("length", LENGTHS)[-1], batch=1))


def may_have_a_pattern(subject: CalledModule) -> bool:
    """A sequence whose length is not free may be a grid, and a kept argument may say what is seen."""
    spelling, lengths = subject.caller.spelling, subject.limits.sizes.get("length", LENGTHS)
    if spelling.shape.rank > 1 or any(may_be_a_mask(x) or may_be_keys(x) for x in subject.kept_values):
        return True
    are_squares = all(math.isqrt(length) ** 2 == length for length in lengths)
    return not {2, 3} & set(lengths) and (spelling.own_grid is not None or are_squares)


def find_pattern(subject: CalledModule, case: MhaCase) -> None:
    """Settles what does not apply. A causal module is left to the rules for sequences."""
    shape, limits = subject.caller.spelling.shape, subject.limits
    if subject.is_pooled:
        limits.refuse("formula", because=by_declaration(NO_ROWS))
        never_causal(subject, by_fit(NO_ROWS))
        refuse(subject, (*MASKS, "weights"), by_fit(NO_ROWS))
    elif may_have_a_pattern(subject) and not subject.crosses(subject.scene(case)):
        case = at_longest(subject, case)
        keys = (0, case.length // 2, case.length - 1)
        first, middle, last = (touched(subject, case, key) for key in keys)
        is_causal = first.all() and not last[0] and not middle[0]
        shape.patterned = not (is_causal or (first & middle & last).all())
        shape.is_one_window = not is_causal and (subject.window_size or 0) ** 2 == case.length
        # A declared window is a promise about a sequence, but on a grid it is the side of a square.
        if shape.patterned and shape.rank == 1 and is_a_band(subject, middle, keys[1]):
            shape.patterned = False
        if shape.patterned:
            because = by_fit("its tokens see each other in a pattern of its own")
            subject.caller.spelling.beyond_the_formula = because.text
            limits.refuse("weights", because=because)
            if "causality" not in subject.conventions.pinned_by and "causal" not in subject.roles:
                never_causal(subject, because)
    if shape.rank > 1 and (shape.patterned or any(map(mixes_a_grid, subject.module.modules()))):
        refuse(subject, (*MASKS, "padding"), by_fit("no mask hides the cells of its grid from each other"))


def is_a_band(subject: CalledModule, reached: Tensor, key: int) -> bool:
    places = reached.nonzero().flatten().tolist()
    return bool(subject.window_size) and key in places and len(places) == places[-1] - places[0] + 1


def mixes_a_grid(part: nn.Module) -> bool:
    return isinstance(part, ACROSS_A_GRID) or (isinstance(part, nn.Conv2d) and max(part.kernel_size) > 1)


def never_causal(subject: CalledModule, because: Reason) -> None:
    subject.conventions.pin("causality", "never", because)


def refuse(subject: CalledModule, features: tuple[str, ...], because: Reason) -> None:
    for feature in features:
        subject.limits.refuse(feature, because=because)
