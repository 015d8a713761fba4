"""Laws of every kind. They have no cases: each reads the contract that probing found."""

from attnspec import law
from attnspec.core.cases import THE_CONTRACT
from attnspec.core.errors import Discard, Undecided, Violation
from attnspec.core.raising import evidence_of_raising
from attnspec.core.reasons import Source
from attnspec.core.trial import trial
from attnspec.infer.attempt import attempt
from attnspec.infer.roles import NO_ROLE

EXCUSES = (Source.USER, Source.REFUSAL, Source.FIT)


def breakage(subject, what, reason):
    """The finding, with the call that shows it."""
    evidence = evidence_of_raising(reason)
    if reason.case:
        with trial(reason.case) as seen:
            attempt(lambda: subject.exercise(reason.case))
        evidence |= {"case": reason.case.recipe(), "work": reason.case.work(), "calls": seen.calls[-1:]}
    return Violation(f"with {what}, it {reason.text}", **evidence)


@law("contract.offers", THE_CONTRACT)
def test_what_it_offers_works_or_is_refused_on_purpose(subject, contract):
    doubtful = {
        feature for offer in contract.offers if not offer.certain for feature in (offer.feature, *offer.forms)
    }
    for limit in contract.limits:
        # Features that are refused together each worked alone, so our call is not what is wrong.
        is_owed = limit.features <= subject.owed and (
            len(limit.features) > 1 or not limit.features & doubtful
        )
        if limit.because.source is Source.FAULT or (limit.because.source is Source.ACCIDENT and is_owed):
            raise breakage(subject, " and ".join(sorted(limit.features)), limit.because)
    for sizes in contract.sizes:
        if sizes.because.source is Source.FAULT:
            raise breakage(subject, f"some values of {sizes.name}", sizes.because)
    for offer in contract.offers:
        limit = subject.limit_on(offer.feature)
        if limit and limit.because.source not in EXCUSES:
            raise Undecided(
                f"{offer.name} was not judged: {limit.because}. "
                f"To leave it out, pass --set without={offer.feature}"
            )


def lost_roles(subject, contract):
    parameters = {*subject.roles.values(), *contract.unexercised}
    for parameter, role in subject.options.each("role").items():
        if parameter not in parameters and role != NO_ROLE:
            yield f"the parameter {parameter} is gone"


def flipped_conventions(subject):
    for name, value in subject.options.settings.items():
        if subject.conventions.get(name, value) != value:
            yield f"{name} is now {subject.conventions[name]}, not {value}"


def new_limits(subject, contract):
    takes = set(subject.options.listed("takes"))
    allowed = [set(together.split("+")) for together in subject.options.listed("refuses")]
    alone = filter(None, map(subject.limit_on, sorted(takes)))
    for limit in dict.fromkeys([*alone, *(limit for limit in contract.limits if limit.features <= takes)]):
        # Under --dtype, what one dtype alone refused is refused outright.
        known = any(features <= limit.features | contract.plain for features in allowed)
        if limit.because.source is not Source.USER and not known:
            yield f"it no longer takes {limit}"


def lost_sizes(subject, contract):
    for sizes in contract.sizes:
        pinned = subject.options.listed(f"sizes.{sizes.name}")
        lost = set(pinned) - set(map(str, sizes.taken))
        if sizes.because.source is not Source.USER and (lost or not pinned):
            yield f"it no longer takes every {sizes.name} that it did: {sizes.because}"


@law("contract.kept", THE_CONTRACT)
def test_it_still_takes_all_that_it_was_pinned_to(subject, contract):
    required = set(subject.options.require)
    losses = [
        f"{name} is required, but was not exercised" for name in contract.unexercised if name in required
    ]
    if "takes" in subject.options.settings:
        losses += [*lost_roles(subject, contract), *flipped_conventions(subject)]
        losses += [*new_limits(subject, contract), *lost_sizes(subject, contract)]
    elif not required & {*subject.roles.values(), *contract.unexercised}:
        raise Discard("no contract is pinned; `attnspec contract` prints one")
    if losses:
        raise Violation("; ".join(losses))


@law("contract.usual", THE_CONTRACT)
def test_it_makes_no_rare_choice_unless_it_says_so(subject, contract):
    for choice in contract.conventions:
        if (words := subject.rare.get((choice.name, choice.value))) and not choice.because:
            raise Violation(
                f"{choice.name} is {choice.value}, which few libraries choose",
                diagnosis=f"{words} If that is intended, pass --set {choice.name}={choice.value}.",
            )
