"""What running the subject on an accelerator needs. None of it starts CUDA unless the user names it."""

import contextlib

import torch
from torch.nn import functional as F

from attnspec.core.errors import AuditError

TF32_TRIAL = 256  # a size for which cuBLAS and cuDNN have tensor-core kernels


def require(name: str) -> None:
    try:
        torch.empty(1, device=name)  # one element, so that the device counts as in use
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AuditError(f"The device {name!r} cannot be used: {error}") from None


def as_current(name: str) -> contextlib.AbstractContextManager[object]:
    """Triton and most extensions launch on the current device, wherever their inputs are."""
    return torch.cuda.device(name) if torch.device(name).type == "cuda" else contextlib.nullcontext()


def holds(name: str, dtype: str) -> bool:
    try:
        torch.empty(1, dtype=getattr(torch, dtype), device=name)
    except (TypeError, RuntimeError):
        return False
    return True


def rounds_to_tf32(name: str, *, convolutions: bool) -> bool:
    """Asks the device, since torch has several switches for it and older cards ignore them all."""
    exact = torch.full((TF32_TRIAL, TF32_TRIAL), 1 + 2**-13, device=name)  # TF32 reads this as 1
    identity = torch.eye(TF32_TRIAL, device=name)
    results = [exact @ identity]
    if convolutions:
        results.append(F.conv1d(exact[None], identity[..., None]))
    return any(bool((result == 1).any()) for result in results)


def peak_memory() -> int:
    """Bytes, on all accelerators. MPS keeps no peak, but its allocator holds on to what it has freed."""
    on_mps = torch.mps.driver_allocated_memory() if torch.backends.mps.is_available() else 0
    return on_mps + sum(map(torch.cuda.max_memory_allocated, in_use()))


def in_use() -> list[int]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)
    if in_use():
        torch.cuda.manual_seed_all(number)


def wait() -> None:
    """Kernels run after their launch, and their errors and hangs must fall on the call that made them."""
    for index in in_use():
        torch.cuda.synchronize(index)


def lasting_error() -> str | None:
    """After an illegal memory access, every later CUDA call of the process fails."""
    try:
        wait()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None
