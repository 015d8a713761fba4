"""A module as the laws see it: something to call, and the formula of each attention in it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from attnspec.core.contract import Contract
from attnspec.core.errors import Undecided, assume
from attnspec.core.options import Options
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import Spelling
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.formula import Fit, Formula


@dataclass(frozen=True)
class Form:
    """What probing found about a module beyond its roles, conventions and limits."""

    spelling: Spelling
    idle: list[str]
    fit: Fit | None
    parts: dict[str, Contract]
    unexplained: str


class MultiHead(CalledModule):
    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__(module, options)
        self.original = module  # parts are copied from this, whose weights no call has rewritten
        self.formula: Formula | None = None  # if the whole module is one attention
        self.parts: dict[str, MultiHead] = {}  # or else the attentions inside it, by path
        self.unexplained = ""  # what was not held to the formula, and the step that settles it

    def part(self, path: str) -> "MultiHead":
        """One of its parts as a subject. The block's conventions say nothing about how that is called."""
        options = self.options
        handed_down = (*self.declarable, "rotary", "output_projection", "grouping", "float32_products")
        kept = {name: value for name, value in options.settings.items() if name in handed_down}
        # A user who says that the block is not causal overrules the names of its parts too.
        heed_names = options.heed_names and options.settings.get("causality") != "never"
        options = replace(options, settings=kept, require=(), heed_names=heed_names)
        return MultiHead(self.original.get_submodule(path), options)

    def hold_to(self, fit: Fit) -> None:
        self.formula, self.layers = Formula(self, fit), 1

    def form(self) -> Form:
        parts = {path: part.contract() for path, part in self.parts.items()}
        fit = self.formula.fit if self.formula else None
        return Form(self.caller.spelling, self.idle, fit, parts, self.unexplained)

    def take_form(self, form: Form) -> None:
        self.caller.spelling, self.idle, self.unexplained = form.spelling, form.idle, form.unexplained
        if form.fit:
            self.hold_to(form.fit)
        for path, contract in form.parts.items():
            self.parts[path] = self.part(path)
            self.parts[path].sign(contract)

    @property
    def formulas(self) -> list[Formula]:
        return [each.formula for each in (self, *self.parts.values()) if each.formula]

    def explained(self, case: MhaCase) -> Iterator[tuple[Formula, MhaCase]]:
        """Each attention that has a known architecture, with the nearest case that it takes."""
        if not self.formulas:
            raise Undecided(self.unexplained)
        nearest = [(formula, formula.nearest(case)) for formula in self.formulas]
        taken = [(formula, near) for formula, near in nearest if formula.subject.takes(near)]
        assume(taken)
        return iter(taken)

    def assert_agrees(self, case: MhaCase) -> None:
        for formula, near in self.explained(case):
            formula.assert_agrees(near, *formula.inputs(near))
