"""Replays a finding under the recorder, and ends the program as the law ended."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from attnspec.core.cases import Case
from attnspec.core.errors import Discard, Rejected, Undecided
from attnspec.core.trial import trial
from attnspec.repro.conditions import conditions_of, overlaps, starts_in
from attnspec.repro.program import Unwritable
from attnspec.repro.recorder import Recorder, Stopped
from attnspec.repro.script import guarded, unless_refused
from attnspec.repro.tracer import Interrupted, Question

if TYPE_CHECKING:
    from attnspec.repro.reproducing import Reproducing

Replay = Callable[[], object]
LAST_QUESTIONS = 6  # those after the one that decided only word the message; each costs a replay


@dataclass(frozen=True)
class Body:
    """A program that fails by exiting with FAIL, unless it says otherwise."""

    text: str
    raises: str = ""  # the name of the subject's exception
    dies: bool = False


def ending_of(recorder: Recorder, replay: Replay) -> BaseException | None:
    try:
        with contextlib.suppress(Discard, Undecided), trial(recorder.case), recorder.recording():
            replay()
    except (AssertionError, Rejected, Stopped, Interrupted) as ending:
        return ending
    return None


def judging(kind: "Reproducing", replay: Replay, case: Case, *, pruned: bool = True) -> Iterator[Body]:
    """For a replay that ends in a violation. If `pruned`, the first omits calls that the verdict ignores."""
    recorder = Recorder(kind, case)
    if not isinstance(failure := ending_of(recorder, replay), AssertionError):
        return
    causes, program = list(chain_of(failure)), recorder.program
    if raised := next((cause for cause in causes if isinstance(cause, Rejected | SystemExit)), None):
        yield Body(guarded(every_call(recorder), kind.subject.options.timeout), raises=error_behind(raised))
        return
    first = [cause for cause in causes if isinstance(cause, AssertionError)][-1]
    if comparison := recorder.comparison_behind(first):
        ending, steps = comparison.source(), comparison.steps
    elif question := question_behind(first, recorder, replay):
        ending = f"if {question.as_answered()}:\n    sys.exit({f'FAIL: {failure}'!r})"
        steps = question.steps
    elif not any(step.calls for step in program.steps):
        raise Unwritable("the law made no call that can be recorded; call the subject with `invoke`")
    else:
        raise Unwritable("the law decides outside torch; end it with assert_within or an assert on a tensor")
    for unpruned in (False, True) if pruned else (True,):
        yield Body("\n".join(program.lines(ending, steps, every_call=unpruned)))


def breaking(kind: "Reproducing", replay: Replay, case: Case) -> Iterator[Body]:
    """For a replay in which the subject breaks by accident. A refusal in its place mends that too."""
    recorder = Recorder(kind, case)
    if isinstance(rejection := ending_of(recorder, replay), Rejected) and rejection.__cause__:
        calls = unless_refused(every_call(recorder))
        yield Body(guarded(calls, kind.subject.options.timeout), raises=error_behind(rejection))


def dying(kind: "Reproducing", replay: Replay, case: Case) -> Iterator[Body]:
    """For a replay that would kill this process: its first call is written down, and never made."""
    recorder, timeout = Recorder(kind, case, dry=True), kind.subject.options.timeout
    if isinstance(stopped := ending_of(recorder, replay), Stopped):
        yield Body(guarded(every_call(recorder), timeout), dies=True)
        if stopped.backward:
            recorder.program.do(stopped.backward)
            yield Body(guarded(every_call(recorder), timeout), dies=True)


def every_call(recorder: Recorder) -> str:
    program = recorder.program
    return "\n".join(program.lines("", len(program.steps), every_call=True)).strip()


def error_behind(rejection: BaseException) -> str:
    return type(rejection.__cause__ or rejection).__name__


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def question_behind(failure: AssertionError, recorder: Recorder, replay: Replay) -> Question | None:
    """What the condition that failed last asked of a tensor.

    A replay that is interrupted at a question shows in its traceback where that was asked.
    """
    failed = traceback.extract_tb(failure.__traceback__)[-1]
    conditions = conditions_of(failed)
    for number, question in reversed(list(enumerate(recorder.tracer.questions))[-LAST_QUESTIONS:]):
        ending = ending_of(Recorder(recorder.kind, recorder.case, interrupt_at=number), replay)
        if isinstance(ending, Interrupted):
            asked = traceback.extract_tb(ending.__traceback__)[-2]  # the last is the tracer
            # Some versions of pytest give the message the place of the whole assert. Messages test no truth.
            is_within = overlaps if isinstance(question.answer, bool) else starts_in
            if asked.filename == failed.filename and any(is_within(asked, one) for one in conditions):
                return question
    return None
