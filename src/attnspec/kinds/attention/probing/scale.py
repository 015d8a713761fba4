"""An object may be built for one head width. Only what it declares says which."""

import inspect
import math
from collections.abc import Collection

import numpy as np
from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, by_declaration
from attnspec.infer.declarations import NUMBERS, Declaration, declarations
from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import names
from attnspec.kinds.attention.cases import WIDTHS, AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit
from attnspec.kinds.attention.subject import Attend

SCALE_NAMES = names("scale", "held_scale", "held_divisor")
USUAL = 128  # few heads are wider
WIDEST = 4 * WIDTHS[-1]  # a scale that suits only a wider head is 1/d, or the like


def keep_to_own_width(attend: Attend, anchor: AttentionCase) -> AttentionCase:
    """The anchor at the width for which the subject's scale is fixed, if it is."""

    def is_right_at(width: int) -> bool:
        return not least_misfit(attend, anchor.but(scores="normal", width=width))

    def kept_to(width: int, because: Reason) -> AttentionCase:
        attend.limits.restrict("width", [width], because)
        return anchor.but(width=width)

    if inspect.isroutine(attend.function) or len(attend.limits.sizes.get("width", ())) == 1:
        return anchor
    declared, scales = declared_width(attend.function), held_scales(attend.function)
    if not (declared or scales) or (is_right_at(anchor.width) and is_right_at(2 * anchor.width)):
        return anchor
    if declared and is_right_at(declared[0]):
        return kept_to(*declared)
    arguments = parameters_of(type(attend.function))
    for scale in scales:
        is_an_argument, size = scale.path in arguments, float(scale.value)
        width = round(max(size, 1 / size) ** 2)
        if (is_an_argument or not declared) and width <= WIDEST and is_right_at(width):
            if not is_an_argument and may_be_a_slip(width, arguments):
                raise AuditError(
                    f"Its scale is right for a head width of {width}, but {scale.reason} does not show "
                    "that it was built for that one. Say which with --set min_width=D --set max_width=D."
                )
            attend.caveats.append(f"its scale is right only for a head width of {width}")
            return kept_to(width, scale.reason)
        if is_an_argument and not min(
            least_misfit(attend, anchor.but(scores="normal"), x) for x in (size, 1 / size)
        ):
            raise AuditError(
                f"Its scale follows from {scale.reason}, and is 1/√D for no head width D. "
                "Build it with the scale of the width that you use."
            )
    is_callable_there = declared and least_misfit(attend, anchor.but(width=declared[0])) == 0
    return kept_to(*declared) if declared and is_callable_there else anchor


def may_be_a_slip(width: int, arguments: Collection[str]) -> bool:
    """Whether a scale that suits `width` is as likely to be 1/√(model width), or 1/d for a narrower head."""
    return bool(set(arguments) & set(names("heads"))) or (width > USUAL and math.isqrt(width) ** 2 == width)


def declared_width(thing: object) -> tuple[int, Reason] | None:
    def first(*concepts: str) -> Declaration | None:
        return next(
            (found for found in declarations(thing, names(*concepts), (int,)) if found.value > 0), None
        )

    if width := first("head_width"):
        return width.value, width.reason
    model, heads = first("model_width"), first("heads", "held_heads")
    if model and heads and model.value % heads.value == 0:
        return model.value // heads.value, by_declaration(f"{model.reason}, with {heads.value} heads")
    return (model.value, model.reason) if model and not heads else None


def held_scales(thing: object) -> list[Declaration]:
    """Each is a factor or a divisor."""
    buffers = thing.named_buffers() if isinstance(thing, nn.Module) else ()
    found = [*declarations(thing, SCALE_NAMES, (*NUMBERS, np.float64, np.float32, Tensor))]
    found += [Declaration(name, buffer) for name, buffer in buffers if name in SCALE_NAMES]
    return [x for x in found if (not isinstance(x.value, Tensor) or x.value.numel() == 1) and x.value > 0]
