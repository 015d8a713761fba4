"""Handling of `nn.Module` subjects, whose owners must get them back as they were."""

import copy
from typing import Any

import torch
from torch import nn

from attnspec.core.cases import Case
from attnspec.core.errors import AuditError
from attnspec.core.options import DTYPES, Options
from attnspec.core.subject import Subject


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


class ModuleSubject(Subject):
    """A module is judged on copies, by default in its own dtype."""

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(options)
        if not isinstance(module, nn.Module):
            raise AuditError(f"A subject of kind {self.kind} must be a torch.nn.Module. Wrap it in one.")
        self.module: nn.Module = evaluating_copy(module, options.device)
        held = (str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters())
        own = next((dtype for dtype in held if dtype in DTYPES), "float32")
        self.copies: dict[str, nn.Module] = {own: self.module}
        self.dtypes = options.dtypes or (own,)
        for dtype in DTYPES:
            if dtype not in self.dtypes:
                self.limits.refuse(dtype, because="not the module's own dtype; ask for it with --dtype")

    def copy_in(self, dtype: str) -> nn.Module:
        if dtype not in self.copies:
            self.copies[dtype] = evaluating_copy(self.module, self.options.device).to(getattr(torch, dtype))
        return self.copies[dtype]

    def learn_lengths(self, anchor: Case) -> None:
        """Modules hold tables and masks of a fixed size, so try each length on the case's ladder."""
        ladder = anchor.ladders["length"]
        refusals = {length: self.refusal(anchor.but(length=length)) for length in ladder}
        taken = [length for length, reason in refusals.items() if reason is None]
        if not taken:
            raise AuditError(
                f"Called on a batch as kind {self.kind}, the module {refusals[ladder[0]]}. "
                f"Wrap it in a module that is called as spec/{self.kind}.md describes."
            )
        if len(taken) < len(ladder):
            self.limits.sizes["length"] = taken
