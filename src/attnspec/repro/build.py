"""Replays a finding under the recorder, ends the script as the law ended, and proves that it fails."""

import contextlib
import re
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from attnspec.core.cases import Case
from attnspec.core.compare import assert_within
from attnspec.core.defaults import their_defaults
from attnspec.core.errors import Discard, Rejected
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.core.trial import trial
from attnspec.kinds.decoder.leaks import assert_blind
from attnspec.kinds.siglip.cases import SiglipCase
from attnspec.kinds.siglip.ranks.faults import assert_like_one_process
from attnspec.kinds.siglip.subject import Loss
from attnspec.report.model import Check
from attnspec.repro.decoders import gradient_leak, weights_from_seed
from attnspec.repro.program import Unwritable
from attnspec.repro.ranks import across_ranks
from attnspec.repro.recorder import Recorder, Stopped
from attnspec.repro.restated import histories, replays
from attnspec.repro.script import guarded, loading, written
from attnspec.repro.training import from_its_own_start

SECONDS_TO_START = 120.0


def reproducer(check: Check, laws: list[Law], subject: Subject, target: str) -> str:
    example, seed = check.counterexample or {}, subject.options.seed % 2**63
    fatal = "law" not in example
    laws = [*laws, Law("contract.offers", laws[0].cases, lambda one, case: one.exercise(case), index=0)][::-1]
    law = next(law for law in laws if (law.clause == check.clause if fatal else law.name == example["law"]))
    case = law.cases.case.from_recipe(example["case"])
    with their_defaults():
        torch.default_generator.manual_seed(seed)
        loader, fresh = loading(target, subject)
    reason, tried = "the case passed when it was run again", set()
    for body, raises in programs(law, subject, fresh, case, fatal):
        if body not in tried:
            tried.add(body)
            script = written(check, seed, loader, weights_from_seed(subject) + body)
            if fails_alone(script, subject.options.timeout, by_raising=raises, by_dying=fatal):
                return script
        reason = "the calls of this case alone do not show the fault"
    raise Unwritable(reason)


def programs(law: Law, subject: Subject, fresh: Any, case: Case, fatal: bool) -> Iterator[tuple[str, bool]]:
    """Programs to try, the shortest first, each with whether it fails by an exception of the subject."""
    if isinstance(subject, Loss) and isinstance(case, SiglipCase) and case.trains and not fatal:
        yield from_its_own_start(subject, fresh, case), False
        return

    def recorded(replay: Callable[[], object], pruned: bool) -> Iterator[tuple[str, bool]]:
        recorder = Recorder(subject, fresh, case, dry=fatal)
        try:
            with contextlib.suppress(Discard, Rejected), trial(case), recorder.recording():
                replay()
        except (AssertionError, Stopped) as failure:
            yield from bodies(recorder, failure, pruned)

    if fatal:
        yield from recorded(partial(law.body, subject, case), pruned=False)
        return
    for replay in replays(law, subject, case):
        yield from recorded(replay, pruned=True)
    for replay in histories(law, subject, case):
        yield from recorded(replay, pruned=False)


def bodies(recorder: Recorder, failure: BaseException, pruned: bool) -> Iterator[tuple[str, bool]]:
    """If `pruned`, the first leaves out the calls whose results the verdict does not read."""
    timeout = recorder.subject.options.timeout
    program, causes = recorder.program, list(chain_of(failure))
    steps = len(program.steps)
    if any(isinstance(cause, Stopped | Rejected | SystemExit) for cause in causes):
        yield guarded("\n".join(program.lines("", steps, every_call=True)).strip(), timeout), True
        return
    frame, line = list(traceback.walk_tb(causes[-1].__traceback__))[-1]
    question = recorder.tracer.questions.get(frame)
    # These two judge out of the tracer's sight: in hooks, and in other processes.
    for caller, _ in traceback.walk_tb(failure.__traceback__):
        if caller.f_code is assert_like_one_process.__code__:
            yield across_ranks(recorder.models.fresh, caller.f_locals), False
            return
    if frame.f_code is assert_blind.__code__:
        yield gradient_leak(recorder.models.fresh, frame.f_locals), False
        return
    if frame.f_code is assert_within.__code__ and recorder.comparison:
        ending, steps = recorder.comparison[0](), recorder.comparison[1]
    elif question and 0 <= line - question.line <= 1:  # an `assert` or an `if`
        asked = question.source().removesuffix(".__bool__()")
        if isinstance(question.answer, bool):
            asked = asked if question.answer else f"not {asked}"
        else:
            asked += f" == {question.answer!r}"
        ending = f"if {asked}:\n    sys.exit({f'FAIL: {failure}'!r})"
    else:
        raise Unwritable("the law decides outside torch; end it with assert_within or an assert on a tensor")
    for every_call in (False, True) if pruned else (True,):
        yield "\n".join(program.lines(ending, steps, every_call)), False


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def fails_alone(script: str, timeout: float, *, by_raising: bool, by_dying: bool) -> bool:
    """Whether it fails as the finding did, in a process that holds nothing from the audit's calls."""
    command, patience = [sys.executable, "-B", "-"], timeout + SECONDS_TO_START
    ended = subprocess.run(command, input=script.encode(), capture_output=True, timeout=patience)
    said = ended.stderr.decode(errors="replace")
    if ended.returncode == 0 or re.search(r"^FAIL: ", said, re.MULTILINE):
        return ended.returncode != 0
    if "Traceback (most recent call last)" not in said:
        return by_dying
    if by_raising and not re.search(r"^(Name|Import|ModuleNotFound)Error", said, re.MULTILINE):
        return not by_dying
    raise Unwritable(f"the script raised {said.strip().splitlines()[-1]}")
