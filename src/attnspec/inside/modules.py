"""Handling of `nn.Module` subjects, whose owners must get them back as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from attnspec.core.cases import Case
from attnspec.core.device import holds
from attnspec.core.errors import AuditError
from attnspec.core.options import DTYPES, Options
from attnspec.core.precision import Precision, precision_of
from attnspec.core.reasons import by_user
from attnspec.core.subject import Subject
from attnspec.core.trial import monitor
from attnspec.infer.attempt import refusal, restrict_sizes, takes_no_call
from attnspec.inside.copies import copy_of
from attnspec.inside.history import drop_history
from attnspec.inside.rehearsal import Rehearsal
from attnspec.inside.weights import fill_unset

ON_CUDNN = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)  # which uses TF32 unless it is told not to


def evaluating_copy(thing: Any, device: str) -> Any:
    """A module's copy in eval mode; any other callable as it is."""
    if not isinstance(thing, nn.Module):
        return thing
    try:
        copied = copy_of(thing)
    except Exception as error:
        raise AuditError(
            f"The module cannot be copied, and audits never change the original: {error}"
        ) from None
    try:
        return copied.to(device).eval()
    except (TypeError, RuntimeError) as error:
        raise AuditError(f"The module cannot be moved to {device!r}: {error}") from None


class ModuleSubject(Subject):
    """A module is judged on copies, by default in its own dtype."""

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(options)
        if not isinstance(module, nn.Module):
            raise AuditError(f"A subject of kind {self.kind} must be a torch.nn.Module. Wrap it in one.")
        self.module: nn.Module = evaluating_copy(module, options.device)
        held = (str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters())
        own = self.own_dtype = next((dtype for dtype in held if dtype in DTYPES), "float32")
        self.copies: dict[str, nn.Module] = {own: self.module}
        self.dtypes = tuple(d for d in options.dtypes if holds(options.device, d)) or (own,)
        self.rehearsal: Rehearsal | None = None
        self.filled: list[str] = []  # the parameters that came without values
        for dtype in DTYPES:
            if dtype not in self.dtypes:
                self.limits.refuse(
                    dtype, because=by_user("not the module's own dtype; ask for it with --dtype")
                )
        self.allow_for_tf32(convolutions=any(isinstance(part, ON_CUDNN) for part in module.modules()))

    def precision(self, dtype: torch.dtype) -> Precision:
        """Modules keep tables, norms and softmaxes in float32 whatever they are cast to."""
        return precision_of(dtype, "float32", self.conventions["float32_products"])

    def fill_unset(self) -> None:
        if unset := fill_unset(self.module):
            self.filled = unset
            more = f" and {len(unset) - 1} more" * (len(unset) > 1)
            self.notes.append(f"{unset[0]}{more} looked uninitialised, and got values in the copy")

    @contextlib.contextmanager
    def probing_limits(self) -> Iterator[None]:
        """Inside this, an index out of range raises on any device as it does on a CPU."""
        self.rehearsal = None if torch.device(self.options.device).type == "cpu" else Rehearsal()
        try:
            yield
        finally:
            self.rehearsal = None

    def run(self, module: nn.Module, args: Any, kwargs: dict[str, Any], *, stateful: bool = False) -> Any:
        """Call one of the copies. This belongs inside `subject_code`."""
        if torch.is_grad_enabled():
            drop_history(module)
        if self.rehearsal:
            return self.rehearsal.call(module, args, kwargs, stateful=stateful)
        return monitor.get().call(module, module, args, kwargs)

    def copy_in(self, dtype: str) -> nn.Module:
        if dtype not in self.copies:
            self.copies[dtype] = evaluating_copy(self.module, self.options.device).to(getattr(torch, dtype))
        return self.copies[dtype]

    def at_length(self, case: Case, length: int) -> Case:
        return case.but(length=length)

    def learn_lengths(self, anchor: Case) -> None:
        """Modules hold tables and masks of a fixed size, so try each length on the case's ladder."""
        with self.probing_limits():
            refusals = {
                length: refusal(self, self.at_length(anchor, length)) for length in anchor.ladders["length"]
            }
        if all(refusals.values()):
            advice = f"Wrap it in a module that is called as spec/{self.kind}.md describes."
            raise takes_no_call(self, list(filter(None, refusals.values())), advice)
        restrict_sizes(self, "length", refusals)
