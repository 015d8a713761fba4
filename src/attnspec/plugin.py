"""The pytest plugin: one test for each law and subject. It imports torch only when it meets a law."""

import contextlib
import inspect
import sys
from collections.abc import Generator
from functools import cache
from typing import TYPE_CHECKING, Any

import pytest

from attnspec.core.errors import AuditError
from attnspec.core.laws import Law, discover, laws_of
from attnspec.core.options import Options

if TYPE_CHECKING:
    from attnspec.core.subject import Subject

DEFAULT_TARGETS = {
    "attention": ["attnspec.impl.attention:attention"],
    "mha": [
        "attnspec.impl.multihead:FusedMultiHeadAttention(12, 3)",
        "attnspec.impl.multihead:SeparateMultiHeadAttention(4, 2)",
    ],
    "decoder": ["attnspec.impl.decoder:Decoder"],
    "siglip": ["attnspec.impl.siglip:SigLIPLoss"],
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--attnspec", metavar="TARGET", help="run attnspec's laws on TARGET, not on impl/")


def pytest_configure(config: pytest.Config) -> None:
    if (target := config.getoption("attnspec")) is None:
        return
    try:
        subject_for(target)
    except AuditError as error:
        raise pytest.UsageError(str(error)) from None
    if config.args_source != pytest.Config.ArgsSource.ARGS:
        config.args = []  # no path was named, so run the installed laws and nothing else


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Session) and not collector.config.args:
        report.result.append(InstalledLaws.from_parent(collector, name="attnspec", nodeid="attnspec"))
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, obj: object) -> list[pytest.Item] | None:
    return items_for(laws, collector) if inspect.isfunction(obj) and (laws := laws_of(obj)) else None


class InstalledLaws(pytest.Collector):
    def collect(self) -> list[pytest.Item]:
        return items_for(discover(), self)


def items_for(laws: list[Law], parent: pytest.Collector) -> list[pytest.Item]:
    chosen = parent.config.getoption("attnspec")
    return [
        LawItem.from_parent(
            parent,
            name=f"{law.body.__name__}[{law.clause}-{law.index}-{target.rpartition(':')[2]}]",
            law=law,
            target=target,
        )
        for law in laws
        for target in ([chosen] if chosen else DEFAULT_TARGETS[law.kind])
        if not chosen or subject_for(chosen).kind == law.kind
    ]


@cache
def subject_for(target: str) -> "Subject":
    from attnspec.core.defaults import their_defaults
    from attnspec.run.bind import bind
    from attnspec.run.inline import like_a_worker
    from attnspec.run.targets import load

    with like_a_worker(), contextlib.redirect_stdout(sys.stderr):
        with their_defaults():
            thing = load(target)
        return bind(thing, Options())


class LawItem(pytest.Item):
    def __init__(self, *, law: Law, target: str, **node: Any) -> None:
        super().__init__(**node)
        self.law, self.target = law, target

    def runtest(self) -> None:
        from attnspec.core.clauses import clause
        from attnspec.report.model import Finding
        from attnspec.report.text import as_string, finding
        from attnspec.run.check import check
        from attnspec.run.diagnose import diagnose
        from attnspec.run.inline import like_a_worker

        with like_a_worker():
            subject = subject_for(self.target)
            laws = [law for law in discover() if law.kind == subject.kind]
            (result,) = diagnose([check(self.law, subject)], [*laws, self.law], subject)
        if result.status == "fail":
            pytest.fail(as_string(finding(Finding(result, []))), pytrace=False)
        if result.status == "hazard":
            pytest.xfail(f"hazard: {result.detail}")
        if result.status != "pass":
            if result.errored or clause(result.clause).core:
                pytest.fail(f"{result.clause} is undecided: {result.detail}", pytrace=False)
            pytest.skip(f"{result.status}: {result.detail}")

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, self.law.body.__code__.co_firstlineno - 1, self.name
