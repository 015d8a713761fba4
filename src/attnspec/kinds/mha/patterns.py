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
OWN_PATTERN = "its tokens do not all see each other"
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


def sees_unknown_keys(subject: CalledModule) -> bool:
    """Whether its rule, mask and padding leave open which keys a token sees."""
    shape = subject.caller.spelling.shape
    return subject.is_pooled or shape.patterned or any(map(may_be_a_mask, subject.kept_values))


def find_pattern(subject: CalledModule, case: MhaCase) -> None:
    """Settles what does not apply. A causal module is left to the rules for sequences."""
    spelling, shape = subject.caller.spelling, subject.caller.spelling.shape
    if subject.is_pooled:
        subject.limits.refuse("formula", because=by_declaration(NO_ROWS))
        subject.conventions.pin("causality", "never", by_fit(NO_ROWS))
        refuse(subject, (*MASKS, "weights"), by_fit(NO_ROWS))
    elif may_have_a_pattern(subject) and not subject.crosses(subject.scene(case)):
        case = at_longest(subject, case)
        shape.patterned = has_a_pattern(subject, case)
        shape.is_one_window = (subject.declared_window or 0) ** 2 == case.length
    if shape.patterned:
        spelling.beyond_the_formula = OWN_PATTERN
        causality = "optional" if "causal" in subject.roles else "never"
        subject.conventions.pin("causality", causality, by_fit(OWN_PATTERN))
    if "weights" in subject.roles and (shape.rank > 1 or sees_unknown_keys(subject)):
        subject.limits.refuse("weights", because=by_fit("its keys need not be its tokens"))
    if shape.rank > 1 and (shape.patterned or any(map(mixes_a_grid, subject.module.modules()))):
        features = (*MASKS, "padding") if subject.roles.keys() & {"mask", "padding", "lengths"} else ()
        refuse(subject, features, by_fit("no mask hides the cells of its grid from each other"))


def has_a_pattern(subject: CalledModule, case: MhaCase) -> bool:
    """Other than everything, the causal triangle and a declared window along a sequence."""
    centre = case.length // 2
    first, middle, last = (touched(subject, case, key) for key in (0, centre, case.length - 1))
    is_causal = first.all() and middle[centre:].all() and not (last[0] or middle[0])
    return not (is_causal or (first & middle & last).all() or is_a_band(subject, middle, centre))


def is_a_band(subject: CalledModule, reached: Tensor, key: int) -> bool:
    places = reached.nonzero().flatten().tolist()
    return bool(subject.window_size) and key in places and len(places) == places[-1] - places[0] + 1


def mixes_a_grid(part: nn.Module) -> bool:
    return isinstance(part, ACROSS_A_GRID) or (isinstance(part, nn.Conv2d) and max(part.kernel_size) > 1)


def refuse(subject: CalledModule, features: tuple[str, ...], because: Reason) -> None:
    for feature in features:
        subject.limits.refuse(feature, because=because)
