"""Finds by trial how a module is called, and which tokens it lets see which."""

import torch
from torch import Tensor

from attnspec.core.reasons import Reason, Source, absent, by_fit
from attnspec.infer.attempt import attempt
from attnspec.infer.declarations import named_as
from attnspec.kinds.mha.calling import CalledModule, Path
from attnspec.kinds.mha.calls import TABLES, Table
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.declared import attributes, declarations, declared
from attnspec.kinds.mha.patterns import find_pattern
from attnspec.kinds.mha.storage import lazy_widths, matrices_of

SLOW = Path(grad=True)  # fast paths check their arguments less
OTHER_LENGTH = 7  # of a second sequence; no probe has as many tokens
WIDEST_HEAD = 256
NO_CORNER = "two sequences have no agreed causal corner"


def refusal(subject: CalledModule, case: MhaCase) -> Reason | None:
    """Unlike a wrong answer, one of the wrong shape may show that our call was wrong."""
    outcome = attempt(lambda: subject.exercise(case), case)
    if outcome.violation:
        return Reason(Source.ACCIDENT, f"gives no usable result: {outcome.violation}", case=case)
    return outcome.refusal


def tables_to_try(subject: CalledModule, sizes: list[int]) -> list[Table | None]:
    """Going without comes last, so that a table which is optional is judged too."""
    if not subject.caller.roles.keys() & {"table", "cos"}:
        return [None]
    said = [width for what in ("rotary_width", "head_width") for width in declarations(subject.module, what)]
    dividing = [width for width in range(WIDEST_HEAD, 1, -1) if any(size % width == 0 for size in sizes)]
    widths = [width for width in dict.fromkeys([*said, *dividing]) if width % 2 == 0]
    forms = TABLES if "table" in subject.roles else ("full", "half", "batched")  # of cos and sin
    tables = [Table(form, width) for width in widths for form in forms]
    return [*tables, None] if subject.limits.allow("positions") else [None, *tables]


def sizes_of_matrices(subject: CalledModule) -> list[int]:
    """Those that may be widths, the likeliest first. The last lazy layer gives the tokens."""
    sizes = [size for p in matrices_of(subject.module) for size in (p.shape[1], *p.shape) if size > 1]
    return list(dict.fromkeys([*sizes, *reversed(lazy_widths(subject.module))]))


def moved(
    subject: CalledModule, case: MhaCase, scene: Scene, where: Tensor, of_sources: bool = False
) -> Tensor:
    """(B, L): the outputs that move by more than rounding when the tokens at `where` are rewritten."""
    fresh = subject.scene(case.but(seed=case.seed + 1))
    if of_sources:
        pairs = zip(fresh.sources, scene.sources, strict=True)
        other = scene.but(sources=tuple(new.where(where[..., None], old) for new, old in pairs))
    else:
        other = scene.but(x=fresh.x.where(where[..., None], scene.x))
    return (subject.settled(case, scene, SLOW).ratios(subject(case, other, path=SLOW)) > 1).any(-1)


def reach(subject: CalledModule, case: MhaCase, key: int) -> Tensor:
    """(B, L): the outputs that one token of the first sample reaches."""
    where = torch.zeros(case.batch, case.length, dtype=torch.bool)
    where[0, key] = True
    return moved(subject, case, subject.scene(case), where)


def find_layout(subject: CalledModule, case: MhaCase) -> None:
    """Tokens mix along the sequence. A module that mixes both axes is taken as batch first."""
    conventions = subject.conventions
    if conventions["layout"] == "unbatched":
        subject.limits.restrict("batch", [1], by_fit("it takes no batch"))
    elif "layout" not in conventions.pinned_by and mixes_along_the_batch(subject, case):
        conventions["layout"] = "sequence_first"


def mixes_along_the_batch(subject: CalledModule, case: MhaCase) -> bool:
    if subject.conventions["layout"] != "batch_first" or subject.caller.spelling.shape.rank > 1:
        return False
    first = torch.arange(case.batch * case.length).view(case.batch, -1) == 0
    scene, crossing = subject.scene(case), bool(case.context)
    reached = attempt(lambda: moved(subject, case, scene, first, of_sources=crossing)).value
    return reached is not None and bool(reached[1:, 0].any() and not reached[:, 1:].any())


def find_context(subject: CalledModule, case: MhaCase) -> MhaCase:
    """If the tokens still see each other, the second sequence is a decoder block's memory."""
    caller, limits, conventions = subject.caller, subject.limits, subject.conventions
    if limits.allow("context") and (reason := refusal(subject, case.but(context=OTHER_LENGTH))):
        limits.refuse("other_length", because=reason)
    crossing, everywhere = subject.adapt(case.but(context=OTHER_LENGTH)), torch.tensor(True)
    may_be_unused = caller.like_transformers and limits.allow("context", "self")
    if may_be_unused and not moved(subject, crossing, subject.scene(crossing), everywhere, True).any():
        limits.refuse("context", because=by_fit("it was not configured for cross-attention"))
    if not limits.allow("context"):
        return case
    if "context" not in conventions:
        # One attention mixes its queries only by a fault, and has at most four matrices.
        has_room = subject.layers > 1 or len(matrices_of(subject.module)) > 4
        mixes = has_room and len(caller.sources) == 1 and reach(subject, crossing, 0)[0, 1:].any()
        conventions["context"] = "memory" if mixes else "keys"
    if conventions["context"] == "keys":
        if limits.allow("self"):
            limits.refuse("context", "causal", because=absent(NO_CORNER))
    elif caller.needs_sources:
        limits.always["context"] = OTHER_LENGTH
    return subject.adapt(case.but(context=None))


def promise_of_causality(subject: CalledModule) -> Reason | None:
    """A name promises it only if the caller has no way to ask for it."""
    caller, module = subject.caller, subject.module
    if said := list(attributes(module, "causal")):
        return said[0].reason if declared(module, "causal") and not caller.like_transformers else None
    others = [name for name in caller.defaults if name != caller.roles.get("padding")]
    can_ask = caller.roles.keys() & {"mask", "causal"} or any("mask" in name for name in others)
    return None if can_ask else named_as(module, "causal")


def find_rule(subject: CalledModule, case: MhaCase) -> None:
    """With no flag, take the nearer of everything and the triangle; then the nearest edge for a window."""
    caller, conventions, limits = subject.caller, subject.conventions, subject.limits
    if not subject.is_pooled and (promise := promise_of_causality(subject)):
        conventions.pin("causality", "always", promise)
    find_pattern(subject, case)
    if subject.crosses(subject.scene(case)):
        conventions.pinned_by.pop("causality", None)
        conventions["causality"] = "never"
        limits.refuse("causal", because=by_fit(NO_CORNER))
    elif "causality" not in conventions.pinned_by:
        if "causal" in caller.roles and caller.defaults[caller.roles["causal"]] is not None:
            conventions["causality"] = "optional"
        else:
            conventions["causality"] = "never"
            ahead = reach(subject, case, case.length - 1)[0, :-1]
            behind = reach(subject, case, 0)[0, 1:]
            causal = ahead.sum() < behind.sum()
            conventions["causality"] = (
                "always" if causal else "optional" if "causal" in caller.roles else "never"
            )
    if conventions["causality"] == "always":
        limits.always["causal"] = True
        limits.refuse("non_causal", because=by_fit("it is always causal"))
        if conventions["context"] == "keys":
            limits.refuse("context", because=by_fit(f"it is always causal, and {NO_CORNER}"))
    if conventions["causality"] == "never":
        limits.refuse(
            "causal", because=conventions.pinned_by.get("causality", absent("it has no causal flag"))
        )
    if not subject.window_size:
        return
    case = subject.adapt(case.but(length=min(subject.window_size + 3, 260)))
    reached = reach(subject, case, 0)[0]

    def misfit() -> float:
        if conventions["window_edge"] == "by_mask" and not caller.like_transformers:
            return torch.inf
        return float((subject.visible(subject.scene(case))[0, :, 0] != reached).sum())

    conventions.detect("window_edge", misfit)
