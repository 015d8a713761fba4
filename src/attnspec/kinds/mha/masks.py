"""Finds how a module takes masks, padding and the causal flag, whatever it calls them."""

from dataclasses import dataclass
from typing import Any

import torch

from attnspec.core.reasons import Reason, Source, absent, by_declaration, by_fit
from attnspec.infer.attempt import attempt, nearest
from attnspec.infer.signatures import REQUIRED
from attnspec.infer.vocabulary import has_word, names
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import ROLES
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.form import OTHER_LENGTH, SLOW, reach, refusal

AXES = {
    "mask": ("LS", "B1LS", "BLS", "LSB"),
    "sample_mask": ("B1LS", "BLS", "LSB"),
    "padding": ("BS", "B11S"),
}
ASKED: dict[str, dict[str, Any]] = {
    "mask": {"mask": "shared"},
    "sample_mask": {"mask": "each"},
    "padding": {"padding": "right"},
}
POLARITIES = {"keep": "keeps_word", "block": "blocks_word", "additive": "adding_word"}
NEARER = 0.5  # a role hides all of a key and no effect hides none, so this much is the midpoint


@dataclass(frozen=True)
class Reading:
    """One way to hand over a mask that the module takes."""

    encoding: str
    numeric: bool
    shapes: list[str]
    leak: float

    def adopt(self, subject: CalledModule, feature: str) -> None:
        spelling, name = subject.caller.spelling, convention_of(feature)
        subject.conventions[name], spelling.shapes[feature] = self.encoding, self.shapes
        spelling.numeric = spelling.numeric | {name} if self.numeric else spelling.numeric - {name}


def convention_of(feature: str) -> str:
    return "padding" if feature == "padding" else "mask"


def readings(
    subject: CalledModule, case: MhaCase, feature: str
) -> tuple[list[Reading], dict[Reason, Reading]]:
    """A shape that it takes at two batch sizes was not broadcast by luck, so it is held to that shape.

    Each refusal comes with the reading that met it.
    """
    conventions, spelling, name = subject.conventions, subject.caller.spelling, convention_of(feature)
    cases = [subject.adapt(case.but(batch=batch, **ASKED[feature])) for batch in (2, 3)]
    settled = feature == "sample_mask" and "mask" in spelling.shapes
    numeric_before, found, refused = spelling.numeric, [], dict[Reason, Reading]()
    for encoding in [conventions[name]] if settled else conventions.candidates(name):
        for numeric in [name in numeric_before] if settled else [False, True][: 1 + (encoding != "additive")]:
            with conventions.supposing():
                leaks = {}
                for axes in AXES[feature]:
                    (tried := Reading(encoding, numeric, [axes], torch.inf)).adopt(subject, feature)
                    if reason := next(filter(None, (refusal(subject, each) for each in cases)), None):
                        refused.setdefault(reason, tried)
                    else:
                        leaks[axes] = leak(subject, cases[0], hiding=True)
                if leaks:  # a shape that it ignores says nothing of what True means
                    found.append(Reading(encoding, numeric, list(leaks), min(leaks.values())))
                    break
    del spelling.shapes[feature]
    spelling.numeric = numeric_before
    return found, refused


def leak(subject: CalledModule, case: MhaCase, *, hiding: bool) -> float:
    """How far the last query moves when a key is rewritten, which the case's mask may be `hiding`."""
    scene, fresh = subject.scene(case), subject.scene(case.but(seed=case.seed + 1))
    keys = subject.visible(scene).shape[-1]
    keep = torch.arange(keys) != keys - 2
    if hiding and scene.mask is not None:
        scene = scene.but(mask=keep.expand_as(scene.mask))
    elif hiding:
        scene = scene.but(padding=keep.expand(case.batch, keys))
    pairs = zip(scene.sources, fresh.sources, strict=True)
    other = (
        scene.but(sources=tuple(old.where(keep[:, None], new) for old, new in pairs))
        if subject.crosses(scene)
        else scene.but(x=scene.x.where(keep[:, None], fresh.x))
    )

    def distance() -> float:
        before, after = (subject(case, each, path=SLOW).detach()[:, -1] for each in (scene, other))
        return float(before.dist(after).nan_to_num(torch.inf))

    return attempt(distance).otherwise(torch.inf)


def unknown_parameters(subject: CalledModule) -> list[str]:
    caller = subject.caller
    known = (
        *caller.roles.values(),
        *caller.sources,
        *caller.spelling.kept.names,
        *names("head_mask"),
    )  # which scales whole heads
    return [name for name in caller.defaults if name not in known and not subject.roles.is_the_users(name)]


def find_unnamed_flag(subject: CalledModule, case: MhaCase) -> None:
    """A switch that hides the last token from most earlier ones, but not the first from later ones."""
    roles, case = subject.roles, case.but(batch=1)
    for name in unknown_parameters(subject):
        if "causal" in roles or subject.caller.defaults[name] is not False:
            continue

        def is_nearer() -> bool:
            ahead = [
                reach(subject, case.but(causal=on), case.length - 1)[0, :-1].sum() for on in (False, True)
            ]
            behind = reach(subject, case.but(causal=True), 0)[0, 1:]
            return bool(ahead[1] < NEARER * ahead[0] and behind.float().mean() > NEARER)

        roles["causal"] = name
        with subject.conventions.supposing(causality="optional"):
            if attempt(is_nearer).value:
                roles.assign("causal", name, by_fit("it hides the future"))
            else:
                del roles["causal"]


def pass_on_the_mask_role(subject: CalledModule, case: MhaCase) -> None:
    """A mask that takes only padding leaves its role to the next parameter that is named as one."""
    roles = subject.roles
    heir = next((name for name in unknown_parameters(subject) if name.lower() in ROLES["mask"]), None)
    if not heir or "mask" not in roles or "padding" in roles or roles.is_the_users(roles["mask"]):
        return
    if any(readings(subject, case, feature)[0] for feature in ("mask", "sample_mask")):
        return
    roles["padding"] = roles.pop("mask")
    if readings(subject, case, "padding")[0]:
        roles.assign("padding", roles["padding"], by_fit("it takes only padding"))
        roles.assign("mask", heir, by_declaration("its name"))
    else:
        roles["mask"] = roles.pop("padding")


def find_unnamed_masks(subject: CalledModule, case: MhaCase) -> None:
    roles = subject.roles
    for name in unknown_parameters(subject):
        if subject.caller.defaults[name] not in (None, REQUIRED):
            continue
        for role in (role for role in ("mask", "padding") if role not in roles):
            if role == "padding" and "lengths" in roles:
                continue
            plain = leak(subject, subject.adapt(case.but(batch=2)), hiding=False)
            roles[role] = name
            if any(reading.leak < NEARER * plain for reading in readings(subject, case, role)[0]):
                roles.assign(role, name, by_fit("it hides keys"))
                break
            del roles[role]


def find_mask(subject: CalledModule, case: MhaCase, feature: str, role: str) -> None:
    parameter = subject.roles[role]
    for encoding, concept in POLARITIES.items():
        if has_word(parameter, concept):
            subject.conventions.pin(
                convention_of(feature), encoding, by_declaration(f"its parameter {parameter}")
            )
    found, refused = readings(subject, case, feature)
    if (reason := nearest(refused)) and (reason.source is Source.FAULT or not found):
        subject.limits.refuse(feature, because=reason)
        if reason.source is Source.FAULT:  # its finding repeats the call
            refused[reason].adopt(subject, feature)
        return
    # An ignored mask ties, and then its name is the best guide to what the fixed module will do.
    usual = "block" if parameter.endswith("padding_mask") else "keep"
    min(found, key=lambda reading: (reading.leak, reading.encoding != usual)).adopt(subject, feature)
    if role == "padding":
        del subject.caller.spelling.shapes[feature][1:]


def find_joining(subject: CalledModule, case: MhaCase) -> None:
    """Under joint attention, one mask covers both sequences, in either order."""
    spelling = subject.caller.spelling
    has_another = subject.conventions["context"] == "memory" or set(names("context")) & set(
        spelling.kept.names
    )
    if "mask" not in subject.roles or not has_another:
        return
    leaks: dict[str | None, float] = {}
    for side in (None, "before", "after"):
        spelling.joined = side
        found = [one for feature in ("mask", "padding") for one in readings(subject, case, feature)[0]]
        if found and side is None:
            return
        leaks[side] = min((one.leak for one in found), default=torch.inf)
    spelling.joined = min(leaks, key=leaks.__getitem__)


def find_masks(subject: CalledModule, case: MhaCase) -> None:
    caller, limits, shapes = subject.caller, subject.limits, subject.caller.spelling.shapes
    pass_on_the_mask_role(subject, case)
    find_unnamed_masks(subject, case)
    find_joining(subject, case)
    for feature in ASKED:
        role = caller.padding_role if feature == "padding" else "mask"
        if role not in caller.roles:
            limits.refuse(feature, because=absent(f"it has no {convention_of(feature)} parameter"))
        elif role == "lengths":
            if reason := refusal(subject, case.but(padding="right")):
                limits.refuse(feature, because=reason)
        elif limits.allow(feature) and not (
            feature == "padding" and role == "mask" and limits.allow("sample_mask")
        ):
            find_mask(subject, case, feature, role)  # or else padding is folded into the mask of each sample
    if caller.padding_role == "mask" and "sample_mask" not in shapes:
        limits.refuse("padding", "mask", because=absent("one argument takes both"))
    if reason := bias_refusal(subject, subject.adapt(case.but(batch=2, mask="bias"))):
        limits.refuse("bias", because=reason)
    if caller.padding_role == "mask":
        limits.refuse("bias", "padding", because=absent("one argument takes both"))
    # Beside a parameter such as `context_mask`, its mask may describe the first sequence alone.
    has_another = any("mask" in name for name in unknown_parameters(subject))
    for feature, asked in ASKED.items() if has_another else ():
        crossing = subject.adapt(case.but(context=OTHER_LENGTH, dtype=subject.dtypes[0], **asked))
        if subject.takes(crossing) and (refusal(subject, crossing) or pads_only_queries(subject, crossing)):
            limits.refuse("context", feature, because=absent("another parameter masks the second sequence"))


def pads_only_queries(subject: CalledModule, case: MhaCase) -> bool:
    """Two sequences of one length take the same padding, so only its effect tells whose it is."""
    if not case.padding or not subject.crosses(subject.scene(case)):
        return False
    return leak(subject, case, hiding=True) > NEARER * leak(subject, case.but(padding=None), hiding=False)


def bias_refusal(subject: CalledModule, case: MhaCase) -> Reason | None:
    """A float mask is a bias if a constant one changes nothing, and a random one changes something."""
    no_bias = absent("it adds no float mask to the scores")
    if "mask" not in subject.caller.spelling.shapes:
        return no_bias

    def adds(scene: Scene) -> bool:
        assert scene.bias is not None
        plain = subject.settled(case, scene.but(bias=None), SLOW)
        constants = (scene.but(bias=torch.full_like(scene.bias, value)) for value in (0, -1))
        flat = all(plain.admits(subject(case, each, path=SLOW)) for each in constants)
        return flat and not plain.admits(subject(case, scene, path=SLOW))

    outcome = attempt(lambda: adds(subject.scene(case)), case)
    return outcome.refusal or (None if outcome.value else no_bias)


def find_causal_flag(subject: CalledModule, case: MhaCase) -> None:
    """torch's `is_causal` only describes a mask, and raises without one."""
    spelling, case = subject.caller.spelling, case.but(causal=True)
    if subject.conventions["causality"] != "optional" or not (reason := refusal(subject, case)):
        return
    spelling.causal_is_hint = "mask" in spelling.shapes and reason.source in (Source.REFUSAL, Source.LIBRARY)
    if not spelling.causal_is_hint or refusal(subject, case):
        spelling.causal_is_hint = False
        subject.limits.refuse("causal", because=reason)
