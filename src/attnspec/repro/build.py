"""Writes a finding's script, and proves in a fresh process that it fails."""

import contextlib
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from attnspec.core.cases import Case
from attnspec.core.defaults import their_defaults
from attnspec.core.kind import kinds
from attnspec.core.laws import Law
from attnspec.core.subject import Subject
from attnspec.loading.discovery import laws_for
from attnspec.report.model import Check
from attnspec.repro.program import Unwritable
from attnspec.repro.replays import Body, breaking, dying
from attnspec.repro.reproducing import Reproducing
from attnspec.repro.script import loading, written

SECONDS_TO_START = 120.0


def reproducing(subject: Subject) -> Reproducing:
    kind: Reproducing = pkgutil.resolve_name(kinds()[subject.kind].reproducing)(subject)
    return kind


def reproducer(check: Check, laws: list[Law], subject: Subject, target: str) -> str:
    kind, seed = reproducing(subject), subject.options.seed % 2**63
    with their_defaults():
        torch.default_generator.manual_seed(seed)
        loader, kind.fresh = loading(target, kind)
    reason, tried = "the case passed when it was run again", set()
    for body in bodies(check, laws, kind):
        if body not in tried:
            tried.add(body)
            script = written(check, seed, loader, kind.preparation() + body.text)
            if fails_alone(script, body, subject.options.timeout):
                return script
        reason = "the calls of this case alone do not show the fault"
    raise Unwritable(reason)


def bodies(check: Check, laws: list[Law], kind: Reproducing) -> Iterator[Body]:
    """Only a process that lived to tell names the law, or the error that the subject raised."""
    example, subject = check.counterexample or {}, kind.subject
    showing = breaking if "raised" in example else dying
    laws = [law for law in laws if law.kind == subject.kind and law.clause == check.clause]
    if not laws:  # probing found it
        case = probing_case(subject, example["case"])
        yield from showing(kind, partial(subject.exercise, case), case)
    for law in laws:
        if example.get("law", law.name) == law.name:
            case = law.cases.case.from_recipe(example["case"])
            if case.looks_inside and "raised" not in example:
                yield auditing(subject, check.clause)
            elif "law" in example and "raised" not in example:
                yield from kind.bodies(law, case)
            else:
                yield from showing(kind, partial(law.body, subject, case), case)


def auditing(subject: Subject, clause: str) -> Body:
    """What was measured inside a call shows in none of its results, so this script needs attnspec."""
    options = subject.options
    chosen = {"kind": subject.kind, "settings": dict(options.settings), "dtypes": options.dtypes}
    arguments = [f"{name}={value!r}" for name, value in {**chosen, "device": options.device}.items()]
    if example := options.example:
        arguments.append(f"example={example.given!r}" if example.asked else "example=source.get_inputs")
    call = f"attnspec.audit(subject, effort='quick', seed={options.seed}, {', '.join(arguments)})"
    ending = "if check.status == 'fail':\n    sys.exit(f'FAIL: {check.detail}')"
    return Body(f"import attnspec\n\ncheck = {call}[{clause!r}]\n{ending}")


def probing_case(subject: Subject, recipe: Mapping[str, Any]) -> Case:
    """The case, in the plainest of its kind's classes that has those fields."""
    classes = dict.fromkeys(law.cases.case for law in laws_for(subject.kind) if law.kind == subject.kind)
    for case_class in sorted(classes, key=lambda one: len(one.mro())):
        with contextlib.suppress(TypeError):
            return case_class.from_recipe(recipe)
    raise Unwritable("no law of its kind has such a case")


def fails_alone(script: str, body: Body, timeout: float) -> bool:
    """Whether it fails as the finding did, in a process that holds nothing from the audit's calls."""
    command, patience = [sys.executable, "-B", "-"], timeout + SECONDS_TO_START
    ended = subprocess.run(command, input=script.encode(), capture_output=True, timeout=patience)
    said = ended.stderr.decode(errors="replace")
    if ended.returncode == 0 or re.search(r"^FAIL: ", said, re.MULTILINE):
        return ended.returncode != 0
    _, raised, trace = said.rpartition("Traceback (most recent call last)")
    if not raised:
        return body.dies
    if body.raises and re.search(rf"^(\S+\.)?{body.raises}\b", trace, re.MULTILINE):
        last_file = re.findall(r'^  File "(.*)", line', trace, re.MULTILINE)[-1]
        if not (body.raises == "NameError" and last_file == "<stdin>"):  # which is the script's own slip
            return True
    raise Unwritable(f"the script raised {said.strip().splitlines()[-1]}")
