"""Finds by trial how a module is called, and which tokens it lets see which."""

import contextlib
from itertools import product

import torch
from torch import Tensor

from attnspec.core.errors import Misshapen, Rejected
from attnspec.core.reasons import Reason, absent, by_declaration, by_fit
from attnspec.infer.attempt import attempt, takes_no_call
from attnspec.kinds.mha.calls import TABLES
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.declared import declared
from attnspec.kinds.mha.storage import lazy_widths, matrices_of
from attnspec.kinds.mha.subject import MultiHead, Path

MASK_AXES = {"mask": ("LS", "B1LS", "BLS"), "sample_mask": ("B1LS", "BLS"), "padding": ("BS", "B11S")}
ASKED: dict[str, dict[str, str]] = {
    "mask": {"mask": "shared"},
    "sample_mask": {"mask": "each"},
    "padding": {"padding": "right"},
}
MAYBE_ACROSS_THE_BATCH = (
    "its tokens mix along the first axis, so it is read as (length, batch, width); if you pass it "
    "(batch, length, width), it attends across the batch: check with --set layout=batch_first"
)
SLOW = Path(grad=True)  # fast paths check their arguments less


def refusal(subject: MultiHead, case: MhaCase) -> Reason | None:
    outcome = attempt(lambda: subject.exercise(case), case)
    return absent(str(outcome.violation)) if isinstance(outcome.violation, Misshapen) else outcome.refusal


def find_widths(subject: MultiHead, anchor: MhaCase) -> MhaCase:
    """Try the sizes of its matrices as widths, with each form of rotary table, until a call succeeds."""
    caller, conventions = subject.caller, subject.conventions
    sizes = [size for p in matrices_of(subject.module) for size in (p.shape[1], *p.shape) if size > 1]
    sizes = list(dict.fromkeys([*sizes, *reversed(lazy_widths(subject.module))]))  # the last gives the tokens
    widths = [width] if (width := subject.declared_size("width")) else sizes
    tables: list[tuple[str, int] | None] = [None]
    if caller.roles.keys() & {"table", "cos"}:
        even = [d for d in range(256, 1, -2) if any(size % d == 0 for size in sizes)]
        tables += [(form, d) for d in even for form in TABLES]
    layouts = [conventions["layout"]] if "layout" in conventions else ["batch_first", "unbatched"]
    reasons = []
    for length, layout, table, width in product((5, 8, 16, 64, 2), layouts, tables, widths):
        caller.table, conventions["layout"] = table, layout
        case = anchor.but(batch=1 if layout == "unbatched" else 2, length=length)
        for others in dict.fromkeys(
            [(width,) * len(caller.sources), *product(sizes, repeat=len(caller.sources))]
        ):
            caller.widths = (width, *others)
            alone = refusal(subject, case)
            beside: Reason | None = absent("it takes no second sequence")
            if caller.sources:
                beside = refusal(subject, case.but(context=length))
            if not alone and beside:
                subject.limits.refuse("context", because=beside)
            if alone and not beside:
                subject.limits.always["context"] = 7
                subject.limits.refuse("self", because=alone)
            if not (alone and beside):
                return case.but(context=length if alone else None)  # until the layout is known
            reasons.append(alone)
    raise takes_no_call(
        subject, reasons, "Give its width with --set width=N, or wrap it as docs/modules.md describes."
    )


def moved(subject: MultiHead, case: MhaCase, scene: Scene, where: Tensor, of_sources: bool = False) -> Tensor:
    """(B, L): the outputs that move by more than rounding when the tokens at `where` are rewritten."""
    fresh = subject.scene(case.but(seed=case.seed + 1))
    if of_sources:
        pairs = zip(fresh.sources, scene.sources, strict=True)
        other = scene.but(sources=tuple(new.where(where[..., None], old) for new, old in pairs))
    else:
        other = scene.but(x=fresh.x.where(where[..., None], scene.x))
    return (subject.settled(case, scene, SLOW).ratios(subject(case, other, path=SLOW)) > 1).any(-1)


def reach(subject: MultiHead, case: MhaCase, key: int) -> Tensor:
    """(B, L): the outputs that one token of the first sample reaches."""
    where = torch.zeros(case.batch, case.length, dtype=torch.bool)
    where[0, key] = True
    return moved(subject, case, subject.scene(case), where)


def find_layout(subject: MultiHead, case: MhaCase) -> None:
    """Tokens mix along the sequence. A module that mixes both axes is taken as batch first."""
    conventions = subject.conventions
    if conventions["layout"] == "unbatched":
        subject.limits.restrict("batch", [1], by_fit("it takes no batch"))
    elif "layout" not in conventions.pinned_by:
        with contextlib.suppress(Rejected, Misshapen):
            first = torch.arange(case.batch * case.length).view(case.batch, -1) == 0
            reached = moved(subject, case, subject.scene(case), first, of_sources=bool(case.context))
            if reached[1:, 0].any() and not reached[:, 1:].any():
                conventions["layout"] = "sequence_first"
                subject.notes.append(MAYBE_ACROSS_THE_BATCH)


def find_context(subject: MultiHead, case: MhaCase) -> MhaCase:
    """If the tokens still see each other, the second sequence is a decoder block's memory."""
    limits, conventions = subject.limits, subject.conventions
    if limits.allow("context", "self") and (reason := refusal(subject, case.but(context=7))):
        limits.refuse("context", because=reason)
    if subject.caller.like_transformers and limits.allow("context", "self"):
        crossing, everywhere = case.but(context=7), torch.tensor(True)
        if not moved(subject, crossing, subject.scene(crossing), everywhere, of_sources=True).any():
            limits.refuse("context", because=absent("it was not configured for cross-attention"))
    if not limits.allow("context"):
        return case
    case = case.but(context=None)
    if "context" not in conventions:
        mixes = len(subject.caller.sources) == 1 and reach(subject, case.but(context=7), 0)[0, 1:].any()
        conventions["context"] = "memory" if mixes else "keys"
    if conventions["context"] == "keys":
        if limits.allow("self"):
            limits.refuse("context", "causal", because=absent("two sequences have no agreed causal corner"))
    elif subject.caller.needs_sources:
        limits.always["context"] = 7
    return subject.adapt(case)


def find_rule(subject: MultiHead, case: MhaCase) -> None:
    """With no flag, take the nearer of everything and the triangle; then the nearest edge for a window."""
    caller, conventions, limits = subject.caller, subject.conventions, subject.limits
    if subject.crosses(subject.scene(case)):
        conventions["causality"] = "never"
    elif "causality" not in conventions.pinned_by:
        if declared(subject.module, "causal") and not caller.like_transformers:
            conventions.pin("causality", "always", by_declaration("its own attribute"))
        elif "causal" in caller.roles and caller.defaults[caller.roles["causal"]] is not None:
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
    if conventions["causality"] == "never":
        limits.refuse("causal", because=absent("it has no causal flag"))
    if not subject.window_size:
        return
    case = subject.adapt(case.but(length=min(subject.window_size + 3, 260)))
    reached = reach(subject, case, 0)[0]

    def misfit() -> float:
        if conventions["window_edge"] == "by_mask" and not caller.like_transformers:
            return torch.inf
        return float((subject.visible(subject.scene(case))[0, :, 0] != reached).sum())

    conventions.detect("window_edge", misfit)


def find_masks(subject: MultiHead, case: MhaCase) -> None:
    """A shape that it takes at two batch sizes was not broadcast by luck, so it is held to that shape."""
    caller, conventions, limits = subject.caller, subject.conventions, subject.limits
    cases = [subject.adapt(case.but(batch=batch)) for batch in (2, 3)]
    for feature, asked in ASKED.items():
        role, name = (caller.padding_role, "padding") if feature == "padding" else ("mask", "mask")
        if role == "lengths" or (role != name and "sample_mask" in caller.shapes):
            continue
        taken: dict[str, list[str]] = {}
        known = name in conventions.pinned_by or (feature == "sample_mask" and "mask" in caller.shapes)
        for encoding in (
            ([conventions[name]] if known else subject.choices[name]) if role in caller.roles else ()
        ):
            for axes in MASK_AXES[feature]:
                caller.shapes[feature] = [axes]
                with conventions.supposing(**{name: encoding}):
                    if not any(refusal(subject, each.but(**asked)) for each in cases):
                        taken.setdefault(encoding, []).append(axes)
        caller.shapes.pop(feature, None)
        if not taken:
            limits.refuse(feature, because=absent(f"it takes no such {name}"))
            continue
        leaks = {}
        for encoding, shapes in taken.items():
            conventions[name], caller.shapes[feature] = encoding, shapes[:1]
            leaks[encoding] = leak(subject, cases[0].but(**asked))
        # An ignored mask ties, and then its name is the best guide to what the fixed module will do.
        usual = "block" if caller.roles[role].endswith("padding_mask") else "keep"
        conventions[name] = min(leaks, key=lambda encoding: (leaks[encoding], encoding != usual))
        caller.shapes[feature] = taken[conventions[name]][: 1 if role == "padding" else None]
    if caller.padding_role == "mask" and "sample_mask" not in caller.shapes:
        limits.refuse("padding", "mask", because=absent("one argument takes both"))
    if "mask" not in caller.shapes or not adds_floats(subject, cases[0]):
        limits.refuse("bias", because=absent("it adds no float mask to the scores"))
    if caller.padding_role == "mask":
        limits.refuse("bias", "padding", because=absent("one argument takes both"))


def leak(subject: MultiHead, case: MhaCase) -> float:
    """How far the last query moves when the keys that a mask hides from it are rewritten."""
    scene, fresh = subject.scene(case), subject.scene(case.but(seed=case.seed + 1))
    keys = subject.visible(scene).shape[-1]
    keep = torch.arange(keys) != keys - 2
    if scene.mask is not None:
        scene = scene.but(mask=keep.expand_as(scene.mask))
    else:
        scene = scene.but(padding=keep.expand(case.batch, keys))
    pairs = zip(scene.sources, fresh.sources, strict=True)
    other = (
        scene.but(sources=tuple(old.where(keep[:, None], new) for old, new in pairs))
        if subject.crosses(scene)
        else scene.but(x=scene.x.where(keep[:, None], fresh.x))
    )
    before, after = (subject(case, each, path=SLOW).detach()[:, -1] for each in (scene, other))
    return float(before.dist(after).nan_to_num(torch.inf))


def adds_floats(subject: MultiHead, case: MhaCase) -> bool:
    """Whether a float mask is a bias. Then a constant one changes nothing, and neither does zero."""
    case = case.but(mask="bias")
    scene = subject.scene(case)
    assert scene.bias is not None
    try:
        plain = subject.settled(case, scene.but(bias=None), SLOW)
        constants = (scene.but(bias=torch.full_like(scene.bias, value)) for value in (0, -1))
        flat = all(plain.admits(subject(case, each, path=SLOW)) for each in constants)
        return flat and not plain.admits(subject(case, scene, path=SLOW))
    except (Rejected, Misshapen):
        return False


def find_hint(subject: MultiHead, case: MhaCase) -> None:
    """torch's `is_causal` only describes a mask, and raises without one."""
    if subject.conventions["causality"] == "optional" and "mask" in subject.caller.shapes:
        subject.caller.causal_is_hint = refusal(subject, case.but(causal=True)) is not None
