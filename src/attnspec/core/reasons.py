"""Where a line of a contract came from. Control flow reads the source, and people read the text."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attnspec.core.cases import Case


class Source(StrEnum):
    USER = "the user"
    DECLARATION = "a declaration"  # a config, an attribute or a name
    API = "a known API"
    FIT = "a fit"  # it follows from how the subject behaves, or from the device
    ABSENCE = "not offered"
    REFUSAL = "a refusal"  # the subject's own `raise` or `assert`
    LIBRARY = "a library's check"
    ACCIDENT = "an accident"
    FAULT = "a fault"  # an error that no call excuses, such as an undefined name
    GAP = "a gap in the audit"  # the text says what the user can do about it


@dataclass(frozen=True)
class Reason:
    source: Source
    text: str
    place: str = ""  # the subject's file:line, if it raised
    progress: tuple[int, ...] = ()  # how far each of the subject's functions had got by then
    case: "Case | None" = None  # on which it raised

    def __str__(self) -> str:
        return f"{self.text} ({self.place})" if self.place else self.text


def by_user(text: str) -> Reason:
    return Reason(Source.USER, text)


def by_declaration(text: str) -> Reason:
    return Reason(Source.DECLARATION, text)


def by_api(text: str) -> Reason:
    return Reason(Source.API, text)


def by_fit(text: str) -> Reason:
    return Reason(Source.FIT, text)


def absent(text: str) -> Reason:
    return Reason(Source.ABSENCE, text)


def gap(text: str) -> Reason:
    return Reason(Source.GAP, text)
