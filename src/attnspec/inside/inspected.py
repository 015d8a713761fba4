"""A module whose calls can be recorded, so that the sites in them can be judged."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.cases import Case
from attnspec.core.errors import AuditError, Rejected, Undecided
from attnspec.core.options import Options
from attnspec.core.precision import precision_of
from attnspec.core.trial import current_trial
from attnspec.inside.modules import ModuleSubject
from attnspec.inside.recorder import record
from attnspec.inside.sites.inspection import Inspection
from attnspec.inside.sites.site import OTHER, Occasion
from attnspec.inside.tape import Tape
from attnspec.inside.weights import learnt_names, weights_of

CHOICES = {
    "architecture": ("softmax", "other"),
    "grouping": ("blocks", "cycle"),
    "rotary": ("as_declared", "unused"),
    "pairing": ("halves", "neighbours"),
    "joining": ("in_order", "any"),
    "gains": ("before_turning", "after_turning"),
    "precision": ("as_given", "mixed"),
    "pattern": ("as_declared", "any"),
    "unused": ("forbidden", "allowed"),
    "names": ("as_declared", "ignored"),
}
SETTINGS = ("heads", "scale", "rotary_base", "rotary_scaling")
MOST_KEPT = 4  # inspections, each of which holds all the tensors of a pass


class Inspected(ModuleSubject):
    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        self.tapes: list[Tape] | None = None  # while calls are recorded
        self.inspections: dict[Case, tuple[Inspection, list[dict[str, Any]]]] = {}
        self.learnt = learnt_names(module)

    def tokens_among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The arguments that hold tokens, and not masks or positions."""
        return tensors_in(args[:1])

    def call_to_record(self, case: Any) -> Mapping[str, Any]:
        """Make one call. Returns what the `Occasion` should say of it."""
        raise NotImplementedError

    @property
    def rests_on_sites(self) -> bool:
        """Whether nothing else holds its attention to the formula."""
        return True

    def declared_scale(self) -> float | None:
        if (text := self.options.settings.get("scale")) is None:
            return None
        try:
            if 0 < float(text) < math.inf:
                return float(text)
        except ValueError:
            pass
        raise AuditError(f"scale must be a positive number, not {text!r}.")

    def run(self, module: nn.Module, args: Any, kwargs: dict[str, Any], *, stateful: bool = False) -> Any:
        if self.tapes is None:
            return super().run(module, args, kwargs, stateful=stateful)
        weights = {name: weight for name, weight in weights_of(module).items() if name in self.learnt}
        returned, tape = record(
            module, lambda: module(*args, **kwargs), self.tokens_among(args, kwargs), weights
        )
        self.tapes.append(tape)
        return returned

    def inspect(self, case: Case) -> Inspection:
        """The laws share their cases, so each is recorded once."""
        trial = current_trial.get()
        if case not in self.inspections:
            if len(self.inspections) >= MOST_KEPT:
                del self.inspections[next(iter(self.inspections))]
            self.inspections[case] = self.recorded(case), trial.calls[-1:] if trial else []
        elif trial:
            trial.calls += self.inspections[case][1]
        return self.inspections[case][0]

    def recorded(self, case: Case) -> Inspection:
        """In float32 if it takes that, because 16 bits are too coarse to measure a scale or an angle."""
        for dtype in dict.fromkeys(("float32", case.dtype)):
            self.tapes = []
            try:
                facts = self.call_to_record(case.but(dtype=dtype))
                return Inspection(self.tapes[-1], self.occasion(self.tapes[-1], facts))
            except Rejected as rejection:
                reason = rejection.reason
            finally:
                self.tapes = None
        self.call_to_record(case)
        raise Undecided(f"its operations could not be recorded, since then it {reason}. {OTHER}")

    def occasion(self, tape: Tape, facts: Mapping[str, Any]) -> Occasion:
        own = precision_of(getattr(torch, self.own_dtype), "float32").u
        return Occasion(
            root=tape.calls[0].module or self.module,
            learnt=self.learnt,
            settings=self.options.settings,
            conventions={name: self.conventions[name] for name in self.conventions.pinned_by},
            scale=self.declared_scale(),
            table_roundoff=own,
            **facts,
        )
