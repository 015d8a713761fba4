"""Ways to show a finding, for where the law's own calls would not make a true script."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from attnspec.core.cases import Case
from attnspec.core.compare import Bounded, assert_within
from attnspec.core.errors import assume
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.infer.attempt import fails
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.diagnosis.history import LINGERING
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.subject import Attend
from attnspec.kinds.mha.cases import MhaCase
from attnspec.kinds.mha.storage import indices_of
from attnspec.kinds.mha.subject import MultiHead

UNSPOKEN = ("causal", "ragged_corner", "grouping")  # conventions that change the answer and not the call


def replays(law: Law, subject: Subject, case: Case) -> Iterator[Callable[[], object]]:
    """What to record, the best first."""
    if law.clause == "mha.projections" and isinstance(subject, MultiHead) and isinstance(case, MhaCase):
        # The law reports what binding found, and calls nothing.
        yield partial(rewrite_an_idle_matrix, subject, case)
    elif isinstance(subject, Attend) and isinstance(case, AttentionCase) and fits_no_reading(subject, case):
        yield partial(judge_where_readings_agree, subject, case)
    yield partial(law.body, subject, case)


def rewrite_an_idle_matrix(module: MultiHead, case: MhaCase) -> None:
    name, values, scene = module.idle[0], module.values.clone(), module.scene(case)
    values[indices_of(module.module)[name]] *= -2
    before, after = module(case, scene), module(case, scene, values)
    assert not before.equal(after), f"rewriting {name} does not change the output"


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


def histories(law: Law, subject: Subject, case: Case) -> Iterator[Callable[[], object]]:
    """The law after one call of the same shape, whose values or options the subject may keep."""
    if not (isinstance(subject, Attend) and isinstance(case, AttentionCase)):
        return

    def after(earlier: AttentionCase) -> None:
        assume(fails(subject.exercise, earlier) is False)
        law.body(subject, case)

    with mock.patch.object(subject, "run", wraps=subject.run) as run:  # a law may choose shapes of its own
        fails(law.body, subject, case)
    if not run.called:
        return
    inputs = run.call_args_list[0].args[0]
    (batch, heads, queries, width), (_, kv_heads, keys, value_width) = inputs.q.shape, inputs.v.shape
    plain = AttentionCase(dtype=case.dtype, seed=case.seed + 1, axes=inputs.form.axes, batch=batch)
    plain = plain.but(kv_heads=kv_heads, group=heads // kv_heads, queries=queries, keys=keys)
    plain = plain.but(width=width, value_width=value_width)
    for change in LINGERING:
        if subject.takes(earlier := subject.adapt(plain.but(**change))):
            # Another shape displaces what this process left behind, which a script's process will not have.
            fails(subject.exercise, subject.adapt(earlier.but(keys=keys + 1, queries=queries + 1)))
            yield partial(after, earlier)
