"""All that probing finds, as one value that nothing changes afterwards."""

from dataclasses import dataclass
from typing import Any

from attnspec.core.limits import Limit
from attnspec.core.reasons import Reason

SPARE_RESULTS = "not all that it returns was judged"  # a caveat


@dataclass(frozen=True)
class Choice:
    name: str  # of a convention or of a parameter
    value: str
    because: Reason | None  # None if it was detected


@dataclass(frozen=True)
class Sizes:
    name: str
    taken: tuple[int, ...]
    because: Reason


@dataclass(frozen=True)
class Offer:
    """Something that the subject offers, and so must get right, refuse on purpose, or have declared out."""

    name: str  # a parameter's, or words such as "its cache"
    feature: str
    clause: str  # which judges it
    forms: frozenset[str] = frozenset()  # further features that it owes, such as its own shape of mask
    certain: bool = False  # there is one way to ask for it, so our call cannot be what is wrong


@dataclass(frozen=True)
class Layer:
    """What was found inside the attention layers that are alike."""

    name: str  # such as layers.{0,1}.attn
    facts: tuple[tuple[str, str], ...]  # each with its label


@dataclass(frozen=True, kw_only=True)
class Contract:
    kind: str
    roles: tuple[Choice, ...]
    conventions: tuple[Choice, ...]
    limits: tuple[Limit, ...]
    sizes: tuple[Sizes, ...]
    always: tuple[tuple[str, Any], ...]
    most_work: int
    offers: tuple[Offer, ...]
    plain: frozenset[str]  # the features of the first call that it took
    unexercised: tuple[str, ...]  # parameters that stay at their defaults
    caveats: tuple[str, ...]
    notes: tuple[str, ...]
    layers: tuple[Layer, ...]
    form: object  # what else its kind needs in order to call it
