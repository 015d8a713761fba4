"""What probing found about a module beyond its roles and conventions, in a form that pickles."""

from dataclasses import dataclass, replace

from torch import Tensor

from attnspec.core.contract import Contract
from attnspec.kinds.mha.formula import Formula
from attnspec.kinds.mha.oracle import Design
from attnspec.kinds.mha.storage import Places
from attnspec.kinds.mha.subject import MultiHead


@dataclass(frozen=True)
class Fitted:
    places: Places
    design: Design
    neutral: Tensor
    cause: str | None
    part: tuple[str, Contract] | None  # of a block: the name of its attention, and that part's own contract


@dataclass(frozen=True)
class Form:
    widths: tuple[int, ...]
    table: tuple[str, int] | None
    shapes: dict[str, list[str]]
    causal_is_hint: bool
    idle: list[str]
    unexplained: str
    fitted: Fitted | None

    def give_to(self, subject: MultiHead) -> None:
        subject.caller = replace(
            subject.caller,
            widths=self.widths,
            table=self.table,
            shapes=self.shapes,
            causal_is_hint=self.causal_is_hint,
        )
        subject.idle, subject.unexplained = self.idle, self.unexplained
        if fitted := self.fitted:
            judged = subject
            if fitted.part:
                judged = subject.part(fitted.part[0])
                judged.sign(fitted.part[1])
            subject.formula = Formula(judged, fitted.places, fitted.design, fitted.neutral, fitted.cause)


def form_of(subject: MultiHead) -> Form:
    caller, fitted = subject.caller, None
    if formula := subject.formula:
        part = None if formula.subject is subject else (formula.subject.path, formula.subject.contract())
        fitted = Fitted(formula.places, formula.design, formula.neutral, formula.cause, part)
    return Form(
        caller.widths,
        caller.table,
        caller.shapes,
        caller.causal_is_hint,
        subject.idle,
        subject.unexplained,
        fitted,
    )
