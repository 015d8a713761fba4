"""Calls a model in every way that a case asks for, and judges nothing."""

from typing import Any

from torch import nn

from attnspec.infer.declarations import declarations
from attnspec.infer.vocabulary import names
from attnspec.inside.copies import copy_of
from attnspec.kinds.decoder.cache import decode_in_parts
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.gradients import backward
from attnspec.kinds.decoder.loss import labelled, returned_loss
from attnspec.kinds.decoder.subject import Decode


class WholeModel(Decode):
    """A `Decode` together with its cache, its loss and its backward pass, each of which builds on that."""

    def exercise(self, case: DecoderCase) -> None:
        inputs = self.inputs(case)
        if case.split:
            for edges in case.splits():
                decode_in_parts(self, case, inputs, edges)
        elif case.gradients:
            backward(self, case)
        elif case.loss:
            returned_loss(self.call(case, labelled(self, case, "targets"), self.ready(case)))
        else:
            result = self.call(case, inputs, self.ready(case))
            result.logits(case.batch, case.length, or_last=self.conventions["logits"] == "last")

    def call_to_record(self, case: DecoderCase) -> dict[str, Any]:
        module, start = self.ready(case), 0
        if case.split:
            decode_in_parts(self, case, self.inputs(case), [0, case.length])
            return {"is_decoder": True}
        if case.beyond:
            module = copy_of(module)  # it may keep the frequencies of its longest call
            end = 2 * context_of(self.module)
            start, case = (end, case) if self.limits.allow("positions") else (0, case.but(length=end))
        inputs = self.inputs(case)
        positions = inputs.places() + start if start else None
        self.call(case, inputs.but(positions=positions) if start else inputs, module)
        return {"is_decoder": True, "positions": None if positions is None else positions[0]}


def context_of(module: nn.Module) -> int:
    """The shortest that it declares, which for a stretched model is the one that it was trained on."""
    stated = declarations(module, names("context_length"), (int,))
    tables = declarations(module, names("rotary_parameters"), (dict,))
    lengths = [
        *(one.value for one in stated),
        *(one.value.get(name, 0) for one in tables for name in names("context_length")),
    ]
    return min((length for length in lengths if length > 1), default=0)
