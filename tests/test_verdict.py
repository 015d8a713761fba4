"""The rules by which a verdict is earned, on a kind small enough to show each alone."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnspec
from attnspec.core.cases import Case, space
from attnspec.core.contract import Offer
from attnspec.core.errors import EngineError, Rejected
from attnspec.core.laws import Law
from attnspec.core.options import Options
from attnspec.core.reasons import Source, by_user, gap
from attnspec.core.subject import Subject
from attnspec.core.trial import subject_code
from attnspec.impl.attention import attention
from attnspec.infer.attempt import learn_refusals, nearest, refusal, restrict_sizes, takes_no_call
from attnspec.loading.discovery import discover
from attnspec.report.model import Check, concluded
from attnspec.run.check import check


def reason_of(function):
    with pytest.raises(Rejected) as rejection, subject_code():
        function()
    return rejection.value.reason


def refuses():
    raise ValueError("no")


def asserts():
    assert math.pi == 3


def forgets_a_branch(flag=False):
    if flag:
        result = 1
    return result


x = torch.ones(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("function", "source"),
    [
        (refuses, Source.REFUSAL),
        (asserts, Source.REFUSAL),
        (lambda: F.dropout(x, p=2), Source.LIBRARY),
        (lambda: F.scaled_dot_product_attention(x, x, x, x.long()), Source.LIBRARY),
        (lambda: x @ torch.ones(3, 3), Source.ACCIDENT),
        (lambda: torch.cat([x, x[0]]), Source.ACCIDENT),
        (lambda: torch.mm(x[None], x[None]), Source.ACCIDENT),
        (lambda: F.scaled_dot_product_attention(x, x, x, torch.ones(3, 3)), Source.ACCIDENT),
        (lambda: nn.Linear(2, 2).wieght, Source.ACCIDENT),
        (lambda: nn.ModuleList([nn.ReLU()])[3], Source.ACCIDENT),
        (lambda: x.shape[7], Source.ACCIDENT),
        (lambda: sofmax(x), Source.FAULT),  # noqa: F821
        (forgets_a_branch, Source.FAULT),
    ],
)
def test_a_refusal_is_told_from_an_accident(function, source):
    reason = reason_of(function)
    assert reason.source is source and reason.place.startswith(f"{__file__}:")


def test_the_nearest_error_is_the_one_that_got_furthest():
    def steps(n):
        assert n > 0, "first"
        assert n > 1, "second"

    assert "second" in nearest(reason_of(lambda n=n: steps(n)) for n in (0, 1, 0)).text


@dataclass(frozen=True, kw_only=True)
class Count(Case):
    kind = "attention"
    ladders = {"size": (1, 2, 3, 4)}  # noqa: RUF012

    size: int = 1
    flag: bool = False
    extra: bool = False

    def features(self):
        return super().features() | {name: (name,) for name in ("flag", "extra") if getattr(self, name)}


class Counter(Subject):
    """It offers `flag`, and never offered `extra`."""

    kind, features = "attention", ("flag", "extra")

    def __init__(self, function, certain=True, **options):
        super().__init__(Options(effort="quick", **options))
        self.function, self.plain = function, frozenset(["float32"])
        self.offers = [Offer("flag", "flag", "toy.flag", certain=certain)]

    def exercise(self, case):
        with subject_code({"size": case.size}):
            self.function(case)

    def probed(self):
        restrict_sizes(self, "size", {size: refusal(self, Count(size=size)) for size in (1, 2, 3, 4)})
        for together in (1, 2):
            learn_refusals(self, Count(), {"flag": {"flag": True}, "extra": {"extra": True}}, together)
        return self


def breaks(when, how=lambda: [][0]):
    return lambda case: how() if when(case) else None


def offers(subject):
    return check(next(law for law in discover() if law.clause == "contract.offers"), subject)


@pytest.mark.parametrize(
    ("function", "status"),
    [
        (breaks(lambda case: case.flag), "fail"),
        (breaks(lambda case: case.flag, refuses), "pass"),
        (breaks(lambda case: case.flag, lambda: F.dropout(x, p=2)), "inconclusive"),
        (breaks(lambda case: case.extra), "pass"),
        (breaks(lambda case: case.extra and case.flag), "pass"),
        (breaks(lambda case: case.extra, forgets_a_branch), "fail"),
        (breaks(lambda case: case.size > 2), "pass"),
        (breaks(lambda case: case.size == 3), "fail"),
        (breaks(lambda case: case.size == 3, refuses), "pass"),
    ],
)
def test_only_what_is_offered_must_not_break(function, status):
    found = offers(Counter(function).probed())
    assert found.status == status and bool(found.location) == (status == "fail")


def test_an_accident_that_our_call_may_have_caused_is_undecided_until_it_is_declared_out():
    function = breaks(lambda case: case.flag)
    found = offers(Counter(function, certain=False).probed())
    assert (found.status, found.needed) == ("inconclusive", True) and "--set without=flag" in found.detail
    assert offers(Counter(function, certain=False, settings={"without": "flag"}).probed()).status == "pass"


@pytest.mark.parametrize(("because", "status"), [(gap("cannot"), "inconclusive"), (by_user("out"), "pass")])
def test_an_offer_that_the_audit_cannot_exercise_is_no_pass(because, status):
    subject = Counter(lambda case: None)
    subject.limits.refuse("flag", because=because)
    assert offers(subject).status == status


def law_of(body=lambda subject, case: subject.exercise(case), **axes):
    return Law("toy.flag", space(Count, {"size": [1, 2, 3, 4], "flag": True}, **axes), body, 0)


def test_an_accident_that_only_a_law_meets_fails_if_it_needs_nothing_unoffered():
    rare = Counter(breaks(lambda case: case.flag and case.size == 4)).probed()
    found = check(law_of(size=4, extra=[True, False]), rare)
    assert found.status == "fail" and found.counterexample["case"].keys() >= {"size", "flag"}
    assert "extra" not in found.counterexample["case"]
    unoffered = Counter(breaks(lambda case: case.extra and case.size == 4)).probed()
    found = check(law_of(extra=[False, True], pairs=True, size=4), unoffered)
    assert (found.status, found.rejected) == ("pass", 1)


def test_a_clause_whose_cases_were_mostly_refused_is_undecided():
    found = concluded(
        check(law_of(), Counter(breaks(lambda case: case.flag and case.size > 1, refuses)).probed()), ()
    )
    assert (found.status, found.needed) == ("inconclusive", True) and "refused 3 of 4 cases" in found.detail


def test_a_comparison_of_nothing_is_no_pass():
    def body(subject, case):
        attnspec.assert_within(torch.zeros(0), attnspec.Bounded(torch.zeros(0), torch.zeros(0)))

    assert check(law_of(body), Counter(lambda case: None)).status == "inconclusive"


def test_a_required_clause_must_pass():
    unsupported = Check(clause="attention.window", status="unsupported", detail="no such parameter")
    assert concluded(unsupported, ["attention.window"]).status == "fail"
    assert concluded(replace(unsupported, status="pass"), ["attention.window"]).status == "pass"


@pytest.mark.parametrize(
    ("message", "advice"), [("needs CUDA tensors", "--device cuda"), ("odd width", "Wrap it")]
)
def test_the_next_step_fits_the_error(message, advice):
    def function():
        raise RuntimeError(message)

    told = str(takes_no_call(Counter(None), [reason_of(function)], "Wrap it."))
    assert f"{message} ({__file__}:" in told and advice in told.splitlines()[-1]


def test_an_undefined_name_on_every_call_is_a_finding():
    report = attnspec.audit(lambda x, y, temperature, bias: sofmax(x), effort="quick")  # noqa: F821
    assert report.verdict == "violates" and "sofmax" in report["contract.offers"].detail


def test_an_error_of_our_own_is_never_charged_to_the_subject(monkeypatch):
    monkeypatch.setattr(Subject, "contract", lambda subject: {}["gone"])
    with pytest.raises(EngineError, match=r"attnspec itself failed(.|\n)*gone"):
        attnspec.audit(attention, effort="quick")


def test_an_assert_inside_the_engine_is_no_finding():
    from attnspec.kinds.attention.layouts import real_tokens

    found = check(law_of(lambda subject, case: real_tokens(None, 1)), Counter(lambda case: None))
    assert (found.status, found.errored, found.needed) == ("inconclusive", True, True)
