"""A module as the laws see it: something to call, to look inside, and perhaps one formula for the whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.errors import Undecided
from attnspec.core.options import Options
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.mha.calling import PLAIN, CalledModule
from attnspec.kinds.mha.calls import TABLE_BASE, Spelling
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.formula import Fit, Formula
from attnspec.kinds.mha.oracle import Rotary


@dataclass(frozen=True)
class Form:
    """What probing found about a module beyond its roles, conventions and limits."""

    spelling: Spelling
    idle: list[str]
    fit: Fit | None
    unexplained: str


class MultiHead(CalledModule):
    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__(module, options)
        self.original = module
        self.formula: Formula | None = None  # if the whole module is one attention
        self.unexplained = ""  # why it has none, and the step that settles it

    def hold_to(self, fit: Fit) -> None:
        self.formula, self.layers = Formula(self, fit), 1

    def form(self) -> Form:
        return Form(
            self.caller.spelling, self.idle, self.formula.fit if self.formula else None, self.unexplained
        )

    def take_form(self, form: Form) -> None:
        self.caller.spelling, self.idle, self.unexplained = form.spelling, form.idle, form.unexplained
        if form.fit:
            self.hold_to(form.fit)

    def fitted(self) -> Formula:
        if self.formula is None:
            raise Undecided(self.unexplained)
        return self.formula

    def assert_agrees(self, case: MhaCase) -> None:
        self.fitted().assert_agrees(case, *self.fitted().inputs(case))

    @property
    def rests_on_sites(self) -> bool:
        return self.formula is None

    def arguments_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.caller.by_position, args, strict=False)) | dict(kwargs)

    def is_of_tokens(self, name: str) -> bool:
        """An argument of unknown role is taken to hold tokens, unless its name says otherwise."""
        if name in (self.roles["x"], *self.caller.sources):
            return True
        words = {*names("position_word"), "mask", "bias", "alibi"}
        return name not in self.roles.values() and words.isdisjoint(words_of(name))

    def tokens_among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        arguments = self.arguments_of(args, kwargs)
        given = [
            arguments[name]
            for name in dict.fromkeys([self.roles["x"], *arguments])
            if self.is_of_tokens(name)
        ]
        return [tensor for tensor in tensors_in(given) if tensor.is_floating_point()]

    def call_to_record(self, case: MhaCase) -> dict[str, Any]:
        scene, spelling = self.scene(case), self.caller.spelling
        self.results(case, scene, None, PLAIN)
        kept = [
            name
            for name in spelling.kept.names
            if not self.is_of_tokens(name) and tensors_in(self.example.get(name))
        ]
        table = spelling.table and Rotary("halves", TABLE_BASE).angles(torch.ones(1), spelling.table.width)[0]
        is_a_line = spelling.shape.rank == 1 and not spelling.shape.patterned
        return {
            "on_a_line": is_a_line and (case.causal or table is not None or spelling.own_grid is None),
            "masked": bool(
                case.mask or case.padding or any("mask" in name or "bias" in name for name in kept)
            ),
            "positions": scene.positions,
            "gives_tables": table is not None or bool(kept),
            "frequencies": table,
        }
