"""The one error that users see, and the signals that end a single case."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

from attnspec.core.reasons import Reason


class AuditError(Exception):
    """The audit cannot start. The message names the cause and the next step."""


class DeviceLost(AuditError):
    """Nothing more can run on the device in this process."""


class AlwaysBreaks(AuditError):
    """The subject takes no call, for a reason that no call could excuse. That is a finding."""

    def __init__(self, kind: str, reason: Reason) -> None:
        super().__init__(f"On every call, it {reason}")
        self.kind, self.reason = kind, reason


class EngineError(AuditError):
    """attnspec itself broke. The subject is never blamed for that."""


class Violation(AssertionError):
    """The subject broke the clause under test."""

    def __init__(self, message: str, **evidence: Any) -> None:
        super().__init__(message)
        self.evidence = evidence

    def at(self, index: tuple[int, ...]) -> "Violation":
        """The same violation, found in a part of a tensor, with its index in the whole."""
        message = str(self).replace(str(list(self.evidence["index"])), str(list(index)), 1)
        return Violation(message, tensor=self.evidence["tensor"], index=index)


class Misshapen(Violation):
    """The subject returned something other than a tensor of the right shape."""


class Rejected(Exception):
    """The subject raised on this input, or has no way to take it. The reason says if that is allowed."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class OutOfMemory(Rejected):
    """The subject ran out of memory, which is a limit and not a fault."""


class Discard(Exception):
    """This case is outside the clause's preconditions."""


class Undecided(Exception):
    """The law cannot judge this subject. The message says what would let it."""


def assume(condition: object) -> None:
    """Skip the current case unless `condition` holds."""
    if not condition:
        raise Discard


@contextlib.contextmanager
def blaming(diagnosis: str | None) -> Iterator[None]:
    """A violation inside this proves the `diagnosis`."""
    try:
        yield
    except Violation as violation:
        violation.evidence["diagnosis"] = diagnosis
        raise


@contextlib.contextmanager
def owning_our_errors() -> Iterator[None]:
    """What the subject raises is `Rejected` by now, so any other error in here is attnspec's."""
    try:
        yield
    except AuditError:
        raise
    except Exception as error:
        trace = traceback.format_exc(limit=-3).partition("\n")[2].rstrip()
        raise EngineError(f"attnspec itself failed, which says nothing about the target:\n{trace}") from error
