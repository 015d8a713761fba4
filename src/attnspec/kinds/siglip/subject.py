"""A SigLIP loss as the laws see it: a batch in, the loss and its gradients back."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from attnspec.core import precision
from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Misshapen, assume
from attnspec.core.options import FRAMEWORKS, PACES, Options
from attnspec.core.subject import Subject
from attnspec.core.trial import subject_code
from attnspec.frameworks.detect import Bridge
from attnspec.infer.signatures import REQUIRED, signature_of
from attnspec.inside.history import drop_history
from attnspec.kinds.siglip.bounds import Expected
from attnspec.kinds.siglip.cases import SCALARS, Batch, SiglipCase
from attnspec.kinds.siglip.oracle import Tower
from attnspec.kinds.siglip.signature import Placement, Slot

CHOICES = {
    "temperature": ("log", "linear"),
    "normalisation": ("inside", "caller"),
    **precision.CONVENTIONS,
    "framework": FRAMEWORKS,
    "pace": PACES,
}
CHUNK_IF_REQUIRED = 4


@dataclass(frozen=True)
class Form:
    """How to call a loss, beyond its conventions."""

    slots: Placement
    chunk_slot: Slot | None
    switch_slot: Slot | None
    start: dict[str, float]
    position: int
    framework: str | None
    needs_group: bool | None


class Loss(Subject):
    kind: ClassVar[str] = "siglip"
    choices = CHOICES
    features = (
        "normalises",
        "backward",
        "temperature_backward",
        "bias_backward",
        "float32_scalars",
        "chunk_size",
        "uneven_chunks",
        "normalise_switch",
        "own_scalars",
    )
    implies: ClassVar[Mapping[str, Collection[str]]] = {
        "temperature_backward": ["backward"],
        "bias_backward": ["backward"],
        "uneven_chunks": ["chunk_size"],
    }

    def __init__(self, function: Any, options: Options) -> None:
        super().__init__(options)
        self.function = function  # a module is our own copy, so calls may overwrite its scalars
        self.bridge = Bridge(self)
        self.slots: Placement = {}
        self.chunk_slot: Slot | None = None
        self.switch_slot: Slot | None = None  # it turns normalisation on and off
        self.switch: dict[str, int] = {}  # the argument that sets it, while a case asks for that
        self.needs_group: bool | None = None  # a process group; settled by the first call that returns
        self.start: dict[str, float] = {}  # the scalars that a module came with
        self.position = 0  # of the loss, among the one-element tensors returned

    def batch(self, case: SiglipCase, towers: tuple[Tensor, Tensor] | None = None) -> Batch:
        """The case's values in this subject's conventions, rounded to the case's dtypes."""
        ours = self.conventions["normalisation"] == "caller"
        x, y = (Tower(rows, normalise=ours).unit.to(case.torch_dtype) for rows in towers or case.towers())
        temperature = math.log(case.t) if self.conventions["temperature"] == "log" else case.t
        return Batch(x, y, *(torch.tensor(one, dtype=case.scalar_dtype) for one in (temperature, case.bias)))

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
        return ["x", "y", *(role for role, slot in self.slots.items() if slot.learnable)]

    @property
    def finest_dtype(self) -> str:
        return next(filter(self.limits.allow, ("float64", "float32", "float16", "bfloat16")))

    def __call__(self, batch: Batch, wrt: Collection[str] = (), chunk: int | None = None) -> "Result":
        drop_history(self.function)
        given = {name: value.to(self.options.device, copy=True) for name, value in vars(batch).items()}
        for role, slot in self.slots.items():
            given[role] = self.placed(slot, given[role])
        # As in training, everything learnable takes part in a backward pass, whichever is asked about.
        live = {name: given[name].requires_grad_() for name in self.learnable if wrt}
        leaves = {name: live[name] for name in wrt}
        by_name = {slot.name: given[role] for role, slot in self.slots.items() if not slot.owned}
        with self.chunked(chunk) as option, subject_code(vars(batch)), torch.set_grad_enabled(bool(wrt)):
            result = self.call(given["x"], given["y"], by_name | option | self.switch)
        tensors = tensors_in(result)
        scalars = [tensor for tensor in tensors if tensor.numel() == 1]
        if len(scalars) <= self.position:
            found = f"shape {list(tensors[0].shape)}" if tensors else f"a {type(result).__name__}"
            raise Misshapen(f"it returned {found}; expected a tensor of one element")
        return Result(Returned(scalars, leaves), self.position)

    @contextlib.contextmanager
    def setting(self, slot: Slot | None, value: int | None) -> Iterator[dict[str, int]]:
        """Set an option for a while, and yield the arguments that this takes. None leaves it alone."""
        if slot is None or value is None:
            yield {}
        elif slot.owned:
            holder, attribute = slot.holder(self.function)
            own = getattr(holder, attribute)
            setattr(holder, attribute, value)
            try:
                yield {}
            finally:
                setattr(holder, attribute, own)
        else:
            yield {slot.name: value}

    def chunked(self, chunk: int | None) -> AbstractContextManager[dict[str, int]]:
        if chunk is None and self.chunk_slot and self.chunk_slot.value_in(self.function) is REQUIRED:
            chunk = CHUNK_IF_REQUIRED
        return self.setting(self.chunk_slot, chunk)

    @contextlib.contextmanager
    def switched(self, case: SiglipCase) -> Iterator[None]:
        """Inside this, the subject and the oracle both normalise as the case says."""
        if case.normalise is None:
            yield
            return
        with (
            self.conventions.supposing(normalisation="inside" if case.normalise else "caller"),
            self.setting(self.switch_slot, case.normalise) as self.switch,
        ):
            try:
                yield
            finally:
                self.switch = {}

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
        return self.bridge.call(self.function, *by_position, **arguments)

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

    def compared(self, case: SiglipCase) -> dict[str, tuple[Tensor, Bounded]]:
        """The loss and the gradients that the case asks about, each beside the oracle's."""
        with self.switched(case):
            batch = self.batch(case)
            expected = self.expect(batch, backward=bool(case.grad))
            result = self(batch, self.wrt(case), case.chunk)
            pairs = {"loss": (result.loss, expected.loss)}
            if case.grad:
                right = expected.gradients(case.upstream)
                pairs |= {name: (x, right[name]) for name, x in result.gradients(case.upstream).items()}
        return pairs

    def assert_agrees(self, case: SiglipCase) -> None:
        assume(type(case) is SiglipCase and not case.trains)  # ranks and training have laws of their own
        for name, (actual, expected) in self.compared(case).items():
            assert_within(actual, expected, name)

    def form(self) -> Form:
        return Form(
            slots=self.slots,
            chunk_slot=self.chunk_slot,
            switch_slot=self.switch_slot,
            start=self.start,
            position=self.position,
            framework=self.bridge.framework,
            needs_group=self.needs_group,
        )

    def take_form(self, form: Form) -> None:
        self.slots, self.chunk_slot, self.switch_slot = form.slots, form.chunk_slot, form.switch_slot
        self.start, self.position = form.start, form.position
        self.bridge.framework, self.needs_group = form.framework, form.needs_group

    def exercise(self, case: SiglipCase) -> None:
        with self.switched(case):
            result = self(self.batch(case), self.wrt(case), case.chunk)
            if case.grad:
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
