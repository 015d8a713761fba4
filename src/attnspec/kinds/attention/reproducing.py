"""An attention function's scripts, where the law's own calls would not make a true one."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from attnspec.core.cases import Case
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import Discard, assume
from attnspec.core.laws import Law
from attnspec.infer.attempt import fails
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis.history import LINGERING
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.subject import Attend
from attnspec.repro.replays import Body, Replay, judging
from attnspec.repro.reproducing import Reproducing

UNSPOKEN = ("causal", "ragged_corner", "grouping")  # conventions that change the answer and not the call


class AttentionReproducing(Reproducing):
    subject: Attend

    def bodies(self, law: Law, case: Case) -> Iterator[Body]:
        assert isinstance(case, AttentionCase)
        if fits_no_reading(self.subject, case):
            yield from judging(self, partial(judge_where_readings_agree, self.subject, case), case)
        yield from super().bodies(law, case)
        for history in histories(law, self.subject, case):
            yield from judging(self, history, case, pruned=False)

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """The audit writes none, and the fix may lie in them."""
        return {}


def fits_no_reading(attend: Attend, case: AttentionCase) -> bool:
    """Whether it errs even with q = 0, where conventions are detected: its fix may then have others."""
    flat = case.but(scores="zero", values="one_hot", grad="")
    return bool(fails(attend.assert_agrees, flat))


def judge_where_readings_agree(attend: Attend, case: AttentionCase) -> None:
    assume(not case.dropout)
    inputs = case.inputs()
    agreed = own = attend.expect(inputs).output
    for rival in readings(attend, inputs):
        agreed = agreed.only((rival.value - own.value).abs() <= own.bound)
    assume(not agreed.bound.isfinite().equal(own.bound.isfinite().expand_as(own.value)))
    assert_within(attend(inputs).output, agreed)


def readings(attend: Attend, inputs: Inputs) -> Iterator[Bounded]:
    """The outputs that right implementations may give to this very call."""
    conventions, calls = attend.conventions, [inputs]
    if "causal" not in attend.signature.roles and "causality" not in conventions.pinned_by:
        calls.append(inputs.but(causal=True))
    for call in calls:
        for name in UNSPOKEN:
            for value in conventions.candidates(name):
                with conventions.supposing(**{name: value}):
                    output = attend.expect(call).output
                yield output


def histories(law: Law, subject: Attend, case: AttentionCase) -> Iterator[Replay]:
    """The law after one call of the same shape, whose values or options the subject may keep."""

    def after(earlier: AttentionCase) -> None:
        assume(fails(subject.exercise, earlier) is False)
        law.body(subject, case)

    if (inputs := first_inputs(law, subject, case)) is None:
        return
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = inputs.q.shape, inputs.v.shape
    plain = AttentionCase(dtype=case.dtype, seed=case.seed + 1, axes=inputs.form.axes, batch=batch)
    plain = plain.but(kv_heads=kv_heads, group=heads // kv_heads, queries=queries, keys=keys)
    plain = plain.but(width=width, value_width=value_width)
    for change in LINGERING:
        if subject.takes(earlier := subject.adapt(plain.but(**change))):
            # Another shape displaces what this process left behind, which a script's process will not have.
            fails(subject.exercise, subject.adapt(earlier.but(keys=keys + 1, queries=queries + 1)))
            yield partial(after, earlier)


def first_inputs(law: Law, attend: Attend, case: AttentionCase) -> Inputs | None:
    """A law may choose shapes of its own, so it is given a stand-in that keeps its inputs and stops it."""
    given: list[Inputs] = []

    def keep(inputs: Inputs, *_: Any, **__: Any) -> Any:
        given.append(inputs)
        raise Discard

    stand_in: Any = copy.copy(attend)
    stand_in.run = keep
    fails(law.body, stand_in, case)
    return given[0] if given else None
