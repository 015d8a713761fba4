"""What running the subject on a CUDA device needs. All of it does nothing until CUDA is in use."""

import torch

from attnspec.core.errors import AuditError


def require(name: str) -> None:
    try:
        torch.empty(0, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AuditError(f"The device {name!r} cannot be used: {error}") from None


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
