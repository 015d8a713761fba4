"""Handling of `nn.Module` subjects, whose owners must get them back as they were."""

import copy
from typing import Any

from torch import nn

from attnspec.core.errors import AuditError


def evaluating_copy(thing: Any, device: str) -> Any:
    """A module's copy in eval mode; any other callable as it is."""
    if not isinstance(thing, nn.Module):
        return thing
    try:
        return copy.deepcopy(thing).to(device).eval()
    except Exception as error:
        raise AuditError(
            f"The module cannot be copied, and audits never change the original: {error}"
        ) from None
