"""torch's global defaults. The subject keeps those that it sets, and the audit keeps its own."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Defaults:
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def now(cls) -> "Defaults":
        return cls(torch.get_default_dtype(), torch.get_default_device())

    def take_over_from(self, other: "Defaults") -> None:
        if self.dtype != other.dtype:
            torch.set_default_dtype(self.dtype)
        if self.device != other.device:
            torch.set_default_device(None if self.device.type == "cpu" else self.device)


OURS = Defaults(torch.float32, torch.device("cpu"))
theirs = OURS


@contextlib.contextmanager
def their_defaults() -> Iterator[None]:
    global theirs
    theirs.take_over_from(OURS)
    grad = torch.is_grad_enabled()
    try:
        yield
    finally:
        theirs = Defaults.now()
        OURS.take_over_from(theirs)
        torch.set_grad_enabled(grad)
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)


@contextlib.contextmanager
def without_autocast(device_name: str) -> Iterator[None]:
    """The caller's autocast would round the subject's products, and serve it casts of earlier weights."""
    with contextlib.ExitStack() as stack:
        for kind in {"cpu", "cuda", torch.device(device_name).type}:
            if torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


@contextlib.contextmanager
def our_defaults() -> Iterator[None]:
    """One thread, so that sums, and so counterexamples, do not depend on the number of workers."""
    global theirs
    callers = theirs = Defaults.now()
    threads = torch.get_num_threads()
    OURS.take_over_from(callers)
    torch.set_num_threads(1)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        callers.take_over_from(Defaults.now())
        theirs = OURS
        torch.set_num_threads(threads)
