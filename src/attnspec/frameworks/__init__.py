"""Bridges to subjects that are not written in torch. Each is a module that an entry point names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Framework(Protocol):
    """What a bridge holds. Reproducers carry its source, so it imports nothing of attnspec's.

    With a `raise` of its own it refuses what its framework cannot take. Any other error in it ends the audit.
    """

    def to_array(self, x: "Tensor", /) -> Any: ...

    def is_array(self, x: object, /) -> bool: ...

    def bridged(self, function: Callable[..., Any], tell: Callable[[str], object]) -> Callable[..., Any]:
        """`function` on tensors. It passes a sentence to `tell` for each conversion that it makes."""
