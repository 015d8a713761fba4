"""A SigLIP loss as the laws see it: a batch in, the loss and its gradients back."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.compare import Bounded
from attnspec.core.errors import Misshapen, Rejected, assume
from attnspec.core.options import Options
from attnspec.core.signatures import signature_of
from attnspec.core.subject import Subject
from attnspec.core.trial import subject_code
from attnspec.siglip.bounds import Expected
from attnspec.siglip.cases import SCALARS, Batch, SiglipCase
from attnspec.siglip.oracle import Tower
from attnspec.siglip.signature import Slot

CHOICES = {
    "temperature": ("log", "linear"),
    "normalisation": ("inside", "caller"),
    "float64_arithmetic": ("float64", "float32"),
}


class Loss(Subject):
    kind: ClassVar[str] = "siglip"
    choices = CHOICES
    features = ("normalises", "backward", "temperature_backward", "bias_backward", "float32_scalars")

    def __init__(self, function: Any, options: Options) -> None:
        super().__init__(options)
        self.function = function  # a module is our own copy, so calls may overwrite its scalars
        self.slots: dict[str, Slot] = {}
        self.position = 0  # of the loss, among the one-element tensors returned

    def batch(self, case: SiglipCase, towers: tuple[Tensor, Tensor] | None = None) -> Batch:
        """The case's values in this subject's conventions, rounded to the case's dtypes."""
        ours = self.conventions["normalisation"] == "caller"
        x, y = (Tower(rows, normalise=ours).unit.to(case.torch_dtype) for rows in towers or case.towers())
        temperature = math.log(case.t) if self.conventions["temperature"] == "log" else case.t
        return Batch(x, y, *torch.tensor([temperature, case.bias], dtype=case.scalar_dtype))

    def expect(self, batch: Batch, *, backward: bool = False) -> Expected:
        """The oracle's answer under this subject's conventions. Skips a case that overflows its dtype."""
        expected = Expected(batch, self.conventions)
        assume(expected.in_range(backward))
        return expected

    def again(self, batch: Batch, other: Batch) -> Bounded:
        """Where the loss of `other` lies, if the formula gives it the same loss as `batch`."""
        bound = self.expect(batch).loss.bound + self.expect(other).loss.bound
        return Bounded(self(batch).loss.double(), bound)

    def wrt(self, case: SiglipCase) -> list[str]:
        """The inputs whose gradients the case asks about."""
        return {"": [], "towers": ["x", "y"], "all": self.learnable}.get(case.grad, [case.grad])

    @property
    def learnable(self) -> list[str]:
        return ["x", "y", *(name for name in SCALARS if self.slots[name].learnable)]

    def __call__(self, batch: Batch, wrt: Collection[str] = ()) -> "Result":
        given = {name: value.to(self.options.device, copy=True) for name, value in vars(batch).items()}
        for role, slot in self.slots.items():
            given[role] = self.placed(slot, given[role])
        # As in training, everything learnable takes part in a backward pass, whichever is asked about.
        live = {name: given[name].requires_grad_() for name in self.learnable if wrt}
        leaves = {name: live[name] for name in wrt}
        by_name = {slot.name: given[role] for role, slot in self.slots.items() if not slot.owned}
        with subject_code(vars(batch)), torch.set_grad_enabled(bool(wrt)):
            result = self.call(given["x"], given["y"], by_name)
        tensors = tensors_in(result)
        scalars = [tensor for tensor in tensors if tensor.numel() == 1]
        if len(scalars) <= self.position:
            found = f"shape {list(tensors[0].shape)}" if tensors else f"a {type(result).__name__}"
            raise Misshapen(f"it returned {found}; expected a tensor of one element")
        return Result(Returned(scalars, leaves), self.position)

    def call(self, x: Tensor, y: Tensor, by_name: dict[str, Any]) -> Any:
        parameters = signature_of(self.function).parameters
        arguments = dict(zip(parameters, (x, y), strict=False)) | by_name
        by_position = [
            arguments.pop(name)
            for index, (name, parameter) in enumerate(parameters.items())
            if name in arguments
            and (
                parameter.kind == parameter.POSITIONAL_ONLY
                or (index < 2 and parameter.kind < parameter.KEYWORD_ONLY)
            )
        ]
        return self.function(*by_position, **arguments)

    def placed(self, slot: Slot, value: Tensor) -> Any:
        """`value` in the form that the slot takes, stored in the module if the slot is its own."""
        if not slot.owned:
            return value.item() if slot.number else value
        holder, attribute = slot.holder(self.function)
        if slot.number:
            setattr(holder, attribute, value.item())
        else:
            tensor = getattr(holder, attribute)
            tensor.data = value.reshape(tensor.shape)
        return getattr(holder, attribute)

    def exercise(self, case: SiglipCase) -> None:
        result = self(self.batch(case), self.wrt(case))
        if case.grad:
            if not result.raw.requires_grad:
                raise Rejected("its loss is not differentiable")
            result.gradients(case.upstream)


@dataclass(frozen=True)
class Result:
    returned: Returned
    position: int

    @property
    def raw(self) -> Tensor:
        return self.returned.tensors[self.position]

    @property
    def loss(self) -> Tensor:
        return self.raw.detach().cpu().reshape(())

    def gradients(self, upstream: float = 1.0) -> dict[str, Tensor]:
        found = self.returned.gradients({self.position: torch.full_like(self.raw, upstream)})
        return {
            name: (value.reshape(()) if name in SCALARS else value).cpu() for name, value in found.items()
        }
