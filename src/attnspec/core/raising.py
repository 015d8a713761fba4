"""Tells from its traceback whether a subject raised on purpose or broke by accident."""

import dis
import re
from pathlib import Path
from types import TracebackType

from attnspec.core.bridges import bridges
from attnspec.core.installed import is_installed
from attnspec.core.reasons import Reason, Source

SUBJECTS_OF_OURS = ("attnspec.impl", "attnspec.frameworks.onnx")
LAWS = ("attnspec.properties", "attnspec.golden")
# Compiled code shows no `raise`, so only its words tell an argument check from shapes that do not fit.
COMPILED_CHECK = re.compile(
    r"not (be )?(yet )?(implemented|supported)|unsupported|only supports?|does(n't| not) support"
    r"|no available kernel|no viable backend|should not be|expected \w+ dtype|AssertionError"
    # torch's own operators say "must" of operands that do not fit each other, too.
    r"|must (be|have)(?! (the )?same (number of dimensions|dtype)| a (matrix|\dD tensor))",
    re.IGNORECASE,
)
LONGEST_MESSAGE = 200


def module_of(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__", ""))


def package_of(step: TracebackType) -> str:
    return module_of(step).partition(".")[0]


def is_bridge(step: TracebackType) -> bool:
    return module_of(step) in bridges().values()


def is_engine(step: TracebackType) -> bool:
    is_ours = package_of(step) == "attnspec" and not module_of(step).startswith((*SUBJECTS_OF_OURS, *LAWS))
    return is_ours or is_bridge(step)


def is_a_raise(step: TracebackType) -> bool:
    """An `assert` compiles to the same instruction."""
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def steps_of(error: BaseException) -> list[TracebackType]:
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    return steps


def own_steps(steps: list[TracebackType]) -> list[TracebackType]:
    """Those in the user's files, and in the package of the first function that is not mere plumbing."""
    theirs = [step for step in steps if not is_engine(step) and package_of(step) != "contextlib"]
    home = next((package_of(step) for step in theirs if package_of(step) != "torch"), "torch")

    def is_own(step: TracebackType) -> bool:
        file = step.tb_frame.f_code.co_filename
        return package_of(step) == home or not (is_installed(Path(file)) or file.startswith("<frozen"))

    return list(filter(is_own, theirs))


def source_of(error: Exception, last: TracebackType, own: list[TracebackType]) -> Source:
    if isinstance(error, NameError):  # UnboundLocalError too
        return Source.FAULT
    if isinstance(error, NotImplementedError):
        return Source.REFUSAL
    if isinstance(error, AttributeError):  # even where a `__getattr__` raises it
        return Source.ACCIDENT
    if is_a_raise(last) and (last in own or is_engine(last)):  # a bridge refuses on its framework's behalf
        return Source.REFUSAL
    if is_a_raise(last):  # a container's word that a key or an index is missing checks no argument of ours
        return Source.ACCIDENT if isinstance(error, LookupError) else Source.LIBRARY
    if not own and not isinstance(error, TypeError):  # the subject is itself compiled, and checks its input
        return Source.REFUSAL
    is_check = isinstance(error, RuntimeError | ValueError) and COMPILED_CHECK.search(str(error))
    return Source.LIBRARY if is_check else Source.ACCIDENT


def reason_for(error: Exception) -> Reason:
    steps = steps_of(error)
    own = own_steps(steps)
    first_line = next(iter(str(error).strip().splitlines()), "")[:LONGEST_MESSAGE]
    return Reason(
        source_of(error, steps[-1], own),
        f"raises {type(error).__name__}: {first_line}".removesuffix(": "),
        place=f"{own[-1].tb_frame.f_code.co_filename}:{own[-1].tb_lineno}" if own else "",
        progress=tuple(step.tb_lasti for step in own),
    )


def is_our_slip(error: BaseException) -> bool:
    """Whether the engine itself broke: on one of its own asserts, or with an error that no builtin raises."""
    last = steps_of(error)[-1]
    if not is_engine(last):
        return False
    if is_bridge(last) and not is_a_raise(last):  # it raises only for what its framework cannot take
        return True
    return type(error) is AssertionError or isinstance(error, NameError | AttributeError | KeyError)


def evidence_of_raising(reason: Reason) -> dict[str, object]:
    """What a finding holds when an error is itself the failure."""
    cause = "It breaks by accident on a valid call, with no `raise` or `assert` of its own."
    return {
        "raised": reason.place or reason.text,
        "location": [reason.place] * bool(reason.place),
        "diagnosis": cause,
    }
