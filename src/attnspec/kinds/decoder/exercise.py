"""Calls a model in every way that a case asks for, and judges nothing."""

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
