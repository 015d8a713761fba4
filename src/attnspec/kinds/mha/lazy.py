"""Builds the lazy layers of a module, by finding a call that it takes."""

from typing import Any

from torch import Tensor, nn

from attnspec.core.options import Options
from attnspec.core.trial import trial
from attnspec.inside.copies import copy_of
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.first_call import first_call


class Unbuilt(CalledModule):
    """Each call gets a new copy, because a wrong guess at the width would fix the layers that it reached."""

    def holding(self, dtype: str, values: Tensor, training: bool) -> nn.Module:
        self.called = copy_of(self.copy_in(dtype))
        return self.called


def built(module: Any, options: Options) -> nn.Module:
    subject = Unbuilt(module, options)
    with trial(anchor := MhaCase(dtype=subject.own_dtype)):
        anchor = first_call(subject, anchor)
        if subject.caller.sources and subject.limits.allow("context"):  # which may have layers of its own
            anchor = anchor.but(context=anchor.length)
        subject.exercise(anchor)
    return subject.called
