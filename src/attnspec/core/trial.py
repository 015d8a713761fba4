"""One case's encounter with a subject: the only door through which the subject's code runs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from attnspec.core import device
from attnspec.core.cases import Case
from attnspec.core.compiling import compiling_every_call
from attnspec.core.defaults import their_defaults
from attnspec.core.errors import DeviceLost, OutOfMemory, Rejected, Violation
from attnspec.core.raising import is_our_slip, reason_for
from attnspec.core.reasons import Source

LARGEST_SHOWN = 64  # elements of one tensor
Tensors = list[torch.Tensor]


class Monitor:
    """Told what is about to run. Workers use it to survive crashes and hangs, and reproducers to record."""

    def starting(self, case: Case) -> None: ...

    def calling(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def call(
        self, callee: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Call `callee`, which is the subject or a copy of it, by way of `run`."""
        return run(*args, **kwargs)

    def backward(
        self, run: Callable[[], Tensors], outputs: Tensors, upstream: Tensors, leaves: Tensors
    ) -> Tensors:
        """The gradients of `leaves`, which `run` finds from those of `outputs`."""
        return run()

    def make(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call a method or class of the subject's that starts a cache."""
        return function(**arguments)

    def lost_device(self, how: str) -> NoReturn:
        raise DeviceLost(
            f"The audit cannot go on, since {how}. Name the subject as a target to survive that."
        )

    def mismatch(self, violation: Violation, actual: torch.Tensor | None, expected: Any, what: str) -> None:
        """A comparison failed, and is about to raise `violation`."""


@dataclass
class Trial:
    case: Case
    calls: list[dict[str, Any]] = field(default_factory=list)
    worst_ratio: float = 0.0  # of error to bound
    sharp: bool | None = None  # whether some bound could tell right from wrong; None if none was used
    remark: str = ""


monitor: ContextVar[Monitor] = ContextVar("monitor", default=Monitor())  # noqa: B039
current_trial: ContextVar[Trial | None] = ContextVar("current_trial", default=None)


@contextlib.contextmanager
def trial(case: Case) -> Iterator[Trial]:
    monitor.get().starting(case)
    device.seed(case.seed)  # the subject's own random numbers
    token = current_trial.set(started := Trial(case))
    try:
        yield started
    finally:
        current_trial.reset(token)


def compared(anything: bool) -> None:
    """A clause passes only if some case compared something that could have been wrong."""
    if (running := current_trial.get()) is not None:
        running.sharp = running.sharp or anything


def remark(text: str) -> None:
    """Say in the report how far a passing law got."""
    if (running := current_trial.get()) is not None:
        running.remark = text


@contextlib.contextmanager
def subject_code(arguments: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Run the subject inside this. `arguments` are what a counterexample shows."""
    if arguments is not None and (running := current_trial.get()) is not None:
        running.calls.append({name: shown(value) for name, value in arguments.items()})
    try:
        with monitor.get().calling(), their_defaults(), compiling_every_call():
            yield
            device.wait()
    except SystemExit as request:
        raise Violation(f"it called sys.exit({request.code!r})") from None
    except Exception as error:
        if lasting := device.lasting_error():
            monitor.get().lost_device(f"it left the device unusable: {lasting}")
        if isinstance(error, Rejected) or is_our_slip(error):
            raise
        running = current_trial.get()
        reason = replace(reason_for(error), case=running.case if running else None)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate" in str(error):
            raise OutOfMemory(replace(reason, source=Source.REFUSAL)) from error
        raise Rejected(reason) from error


def shown(value: Any) -> Any:
    """`value` as plain data: small tensors whole, large ones by shape."""
    if isinstance(value, tuple):
        return tuple(map(shown, value))
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, bool | int | float | None) else type(value).__name__
    summary: dict[str, Any] = {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if not value.is_contiguous() or value.storage_offset():
        summary |= {"strides": list(value.stride()), "offset": value.storage_offset()}
    if value.numel() <= LARGEST_SHOWN:
        summary["values"] = value.tolist()
    return summary


class Watcher(Monitor):
    """Stands in front of the present monitor, which still keeps the time."""

    def __init__(self) -> None:
        self.outer = monitor.get()

    def starting(self, case: Case) -> None:
        self.outer.starting(case)

    def calling(self) -> contextlib.AbstractContextManager[None]:
        return self.outer.calling()

    def lost_device(self, how: str) -> NoReturn:
        self.outer.lost_device(how)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = monitor.set(self)
        try:
            yield
        finally:
            monitor.reset(token)
