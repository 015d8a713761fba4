"""Tries the rest of what a module offers, and lists it all for the verdict."""

from functools import partial
from itertools import combinations

from torch import Tensor

from attnspec.core.autodiff import tensors_in
from attnspec.core.contract import SPARE_RESULTS, Offer
from attnspec.core.errors import Misshapen
from attnspec.core.reasons import Reason, Source, absent, by_fit, gap
from attnspec.infer.attempt import attempt, nearest
from attnspec.kinds.mha.cache import carried
from attnspec.kinds.mha.caching import find_cache
from attnspec.kinds.mha.calling import Path
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.form import OTHER_LENGTH, SLOW, refusal
from attnspec.kinds.mha.masks import ASKED
from attnspec.kinds.mha.subject import MultiHead

POSITION_ROLES = ("table", "cos", "sin", "positions")


def positions_refusal(subject: MultiHead, case: MhaCase) -> Reason | None:
    caller, spelling = subject.caller, subject.caller.spelling
    if not caller.roles.keys() & set(POSITION_ROLES):
        return absent("it takes no positions")
    case = case.but(positions=True)
    if subject.crosses(subject.scene(case)):
        return by_fit("two sequences share no positions")
    if "positions" in caller.roles and not spelling.positions:
        reasons = []
        for axes in ("BL", "L"):
            spelling.positions = axes
            if (reason := refusal(subject, case)) is None:
                break
            reasons.append(reason)
        else:
            spelling.positions = None
            return nearest(reasons)
    if caller.roles.keys() & {"table", "cos"} and not spelling.table:
        return gap("it takes none of the known forms of rotary table")
    if reason := refusal(subject, case):
        return reason
    scene = subject.scene(case)
    ignored = subject.settled(case, scene.but(positions=None)).admits(subject(case, scene))
    if ignored and not (
        subject.formula and subject.formula.design.rotary
    ):  # the oracle judges one that turns
        return gap("other positions leave its output as it is, which only a layer without positions may do")
    return None


def weights_refusal(subject: MultiHead, case: MhaCase) -> Reason | None:
    if "weights" not in subject.roles:
        return absent("it has no weights flag")
    flipped = attempt(lambda: subject(case, subject.scene(case), path=Path(other_weights=True)), case)
    subject.caller.spelling.weights_alone = isinstance(flipped.violation, Misshapen)
    asked = attempt(lambda: subject.exercise(case.but(weights=True)), case.but(weights=True))
    return flipped.refusal or asked.refusal or (gap(str(asked.violation)) if asked.violation else None)


def training_refusal(subject: MultiHead, case: MhaCase) -> Reason | None:
    if reason := refusal(subject, case.but(training=True)):
        return reason
    if any(hasattr(part, "running_mean") for part in subject.module.modules()):
        return by_fit("it keeps running statistics, so training differs by design")
    scene, training = subject.scene(case), Path(grad=True, training=True)
    first, again = (subject(case, scene, path=training).nan_to_num() for _ in range(2))
    return None if first.equal(again) else by_fit("in training it has noise that no attribute turns off")


def backward_refusal(subject: MultiHead, case: MhaCase) -> Reason | None:
    return refusal(subject, case.but(backward=True))


def learn_pairs(subject: MultiHead, anchor: MhaCase) -> None:
    """Options that it refuses together on purpose, as torch does a mask beside the causal flag."""
    asked = {
        **ASKED,
        "bias": {"mask": "bias"},
        "causal": {"causal": True},
        "context": {"context": OTHER_LENGTH},
    }
    for (first, one), (second, other) in combinations(asked.items(), 2):
        case = subject.adapt(anchor.but(**{"batch": 2, "dtype": subject.dtypes[0], **one, **other}))
        if {first, second} <= case.features().keys() and not subject.limits.conflicts(case):
            reason = attempt(partial(subject, case, subject.scene(case), path=SLOW), case).refusal
            if reason and reason.source in (Source.REFUSAL, Source.LIBRARY):
                subject.limits.refuse(first, second, because=reason)


def try_the_rest(subject: MultiHead, case: MhaCase) -> None:
    limits = subject.limits
    learn_pairs(subject, case)
    for feature, probe in {
        "positions": positions_refusal,
        "weights": weights_refusal,
        "training": training_refusal,
        "backward": backward_refusal,
    }.items():
        if limits.allow(feature) and (reason := probe(subject, case)):
            limits.refuse(feature, because=reason)
    if subject.conventions["context"] == "keys":
        limits.refuse("context", "positions", because=absent("two sequences share no positions"))
    if "lengths" not in subject.roles:
        limits.refuse("lengths", because=absent("it has no parameter for lengths"))
    elif subject.caller.padding_role != "lengths":
        limits.refuse("lengths", because=gap("its padding goes through its padding mask alone"))
    elif limit := limits.against(["lengths"]):
        limits.refuse("padding", because=limit.because)
    find_cache(subject, case)


def note_spare_results(subject: MultiHead, case: MhaCase) -> None:
    def count() -> int:
        module = subject.holding(case.dtype, subject.values, training=False)
        returned = subject.returned(module, case, subject.folded(subject.scene(case)), SLOW)
        cache = (
            carried(None, returned) if "cache" in subject.roles and subject.limits.allow("cache") else None
        )
        judged = [] if isinstance(cache, Tensor) else tensors_in(cache)  # a bare tensor may be the weights
        return len(tensors_in(returned)) - len(judged)

    if "weights" not in subject.roles and attempt(count, case).otherwise(0) > 1:
        subject.caveats.append(SPARE_RESULTS)


def feature_of_mask(subject: MultiHead) -> str:
    """The one form that its mask owes: the first that works, or that the user declared out."""
    forms = ["mask", "sample_mask", "padding"][: 3 if subject.caller.padding_role == "mask" else 2]
    limits = {form: subject.limit_on(form) for form in forms}
    return next(
        (f for f, limit in limits.items() if not limit or limit.because.source is Source.USER), "mask"
    )


def list_offers(subject: MultiHead) -> None:
    caller, roles, limits = subject.caller, subject.roles, subject.limits
    has_oracle = limits.allow("formula")
    output = "mha.output" if has_oracle else "mha.visibility"
    has_flag = subject.conventions["causality"] == "optional"
    judged_by = {
        "mask": (feature_of_mask(subject), "mha.visibility"),
        "padding": ("padding", "mha.padding"),
        "lengths": ("padding" if caller.padding_role == "lengths" else "lengths", "mha.padding"),
        "weights": ("weights", "mha.weights"),
        **({"causal": ("causal", "mha.causality")} if has_flag else {}),
        **dict.fromkeys(POSITION_ROLES, ("positions", output)),
    }
    for role, (feature, clause) in judged_by.items():
        if role in roles:
            subject.offers.append(Offer(roles[role], feature, clause, certain=role in ("causal", "weights")))
    for name in caller.sources:
        subject.offers.append(Offer(name, "context", output))
    if caller.sources and limits.allow("context"):
        # A table for the queries may be too short for the keys, and q, k and v may be meant as one sequence.
        certain = "context" in roles and not roles.keys() & set(POSITION_ROLES)
        subject.offers.append(
            Offer("a second sequence of another length", "other_length", output, certain=certain)
        )
    subject.offers.append(Offer("training mode", "training", "mha.paths", certain=True))
    if any(parameter.requires_grad for parameter in subject.original.parameters()):
        clause = "mha.gradients" if subject.formula else "mha.backward"
        subject.offers.append(Offer("its backward pass", "backward", clause, certain=True))
    sizes = (one.place[0] for one in caller.spelling.kept.followers if one.axis is None)
    passed = {roles["x"], *sizes, *(offer.name for offer in subject.offers)}
    subject.unexercised = [name for name in caller.defaults if name not in passed]
