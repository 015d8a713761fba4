"""The pytest plugin. It imports torch only when it meets a law or a suite."""

import contextlib
import inspect
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from attnspec.config import TARGET_KEYS, Entry, find_config, with_folders_from
from attnspec.core.clauses import clause, clauses
from attnspec.core.errors import AuditError
from attnspec.core.laws import Law, laws_of
from attnspec.core.options import EFFORTS, require_one_of
from attnspec.report.model import Finding
from attnspec.suites import Candidate, Suite

DEFAULT_TARGETS = {
    "attention": ["attnspec.impl.attention:attention"],
    "mha": [
        "attnspec.impl.multihead:FusedMultiHeadAttention(12, 3)",
        "attnspec.impl.multihead:SeparateMultiHeadAttention(4, 2)",
    ],
    "decoder": ["attnspec.impl.decoder:Decoder"],
    "siglip": ["attnspec.impl.siglip:SigLIPLoss"],
}
CANDIDATES = pytest.StashKey[dict[tuple[Any, ...], Candidate]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--attnspec", metavar="TARGET", help="run attnspec's laws on TARGET, not on impl/")
    parser.addoption("--attnspec-effort", choices=EFFORTS, help="the effort of every attnspec law and suite")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("attnspec") is None:
        return
    with errors_as(pytest.UsageError):
        for candidate in chosen(config):
            if not candidate.laws:
                raise AuditError(f"No law applies to {candidate.entry.subject}.")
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
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> list["LawItem"] | None:
    with errors_as(pytest.Collector.CollectError):
        if type(obj) is Suite:
            return list(clause_items(obj, name, collector))
        if inspect.isfunction(obj) and (laws := laws_of(obj)):
            pairs = [(law, candidate) for law in laws for candidate in candidates_for(law, collector)]
            return [item for pair in pairs for item in law_items(*pair, collector)]
    return None


@contextlib.contextmanager
def errors_as(kind: type[Exception]) -> Iterator[None]:
    """pytest shows its own errors without a traceback."""
    try:
        yield
    except AuditError as error:
        raise kind(f"attnspec: {error}") from None


def candidate_of(entry: Entry, config: pytest.Config) -> Candidate:
    """The same one for all the tests that ask the same of a subject, so that it is probed once."""
    if effort := config.getoption("attnspec_effort"):
        entry = entry.but({"effort": effort})
    subject = entry.subject if isinstance(entry.subject, str) else id(entry.subject)
    known, candidate = config.stash.setdefault(CANDIDATES, {}), Candidate(entry)
    example = entry.options.get("example")  # large tensors that differ may print alike
    given = example if isinstance(example, str) else id(example)
    return known.setdefault((subject, given, entry.name, entry.root, repr(candidate.options)), candidate)


def chosen(config: pytest.Config) -> list[Candidate]:
    entries = find_config(config.invocation_params.dir).entries(config.getoption("attnspec"))
    return [candidate_of(entry, config) for entry in entries]


def candidates_for(law: Law, parent: pytest.Collector) -> list[Candidate]:
    """A property file runs on --attnspec's target, or else on the project's, or else on impl/."""
    config = parent.config
    if config.getoption("attnspec"):
        return [candidate for candidate in chosen(config) if law.applies_to(candidate.kind)]
    entries = find_config(parent.path.parent).targets or [
        Entry(target, target.rpartition(":")[2], config.invocation_params.dir, {"kind": kind})
        for kind, targets in DEFAULT_TARGETS.items()
        for target in targets
    ]
    candidates = (candidate_of(entry, config) for entry in entries)
    return [candidate for candidate in candidates if law.applies_to(candidate.kind)]


class InstalledLaws(pytest.Collector):
    def collect(self) -> list["LawItem"]:
        pairs = [(law, candidate) for candidate in chosen(self.config) for law in candidate.laws]
        return [item for pair in pairs for item in law_items(*pair, self)]


def law_items(law: Law, candidate: Candidate, parent: pytest.Collector) -> Iterator["LawItem"]:
    label, line = f"{law.clause}-{law.index}-{candidate.entry.name}", law.body.__code__.co_firstlineno - 1
    return in_parts(law.body.__name__, label, [law], candidate, parent, line)


def in_parts(
    name: str, label: str, laws: list[Law], candidate: Candidate, parent: pytest.Collector, line: int = 0
) -> Iterator["LawItem"]:
    """A deep run has a test for each part, so that it spreads over many workers."""
    effort = candidate.options.effort
    for part in max((law.parts(effort) for law in laws), key=len, default=()):
        item = f"{name}[{label}{f'-part{part}' if part else ''}]"
        own = [law for law in laws if part in law.parts(effort)]
        yield LawItem.from_parent(parent, name=item, laws=own, part=part, candidate=candidate, line=line)


def clause_items(suite: Suite, name: str, parent: pytest.Collector) -> Iterator["LawItem"]:
    for key in suite.options:
        require_one_of("option", key, [key for key in TARGET_KEYS if key not in ("target", "name")])
    options = with_folders_from(Path.cwd(), suite.options)
    entries = find_config(parent.path.parent).entries(suite.subject)
    for entry in entries:
        candidate = candidate_of(entry.but(options), parent.config)
        groups: dict[str, list[Law]] = {clause_id: [] for clause_id in clauses()}
        for law in candidate.laws:
            groups.setdefault(law.clause, []).append(law)
        candidate.options.require_known_clauses(groups)
        prefix = f"{entry.name}-" if suite.subject is None or len(entries) > 1 else ""
        for clause_id, laws in groups.items():
            yield from in_parts(name, prefix + clause_id, laws, candidate, parent)


class Broken(Exception):
    """The subject breaks the clause. An expected failure excuses this and nothing else."""


class LawItem(pytest.Item):
    """One part of one law, or of all the laws of one clause, on one subject."""

    def __init__(self, *, laws: list[Law], part: int, candidate: Candidate, line: int, **node: Any) -> None:
        # Only an id given as text is split at its bracket, as are those that --lf remembers.
        super().__init__(nodeid=f"{node['parent'].nodeid}::{node['name']}", **node)
        self.laws, self.part, self.candidate, self.line = laws, part, candidate, line
        self.excuse = candidate.options.expected_failures.get(laws[0].clause)
        if self.excuse:
            # One law or part of a failing clause may well pass, so only the whole can pass unexpectedly.
            strictness = {} if candidate.is_a_whole_clause(laws) else {"strict": False}
            self.add_marker(pytest.mark.xfail(reason=self.excuse, raises=Broken, **strictness))

    def runtest(self) -> None:
        from attnspec.report.text import as_string, finding

        result = self.candidate.check(self.laws, self.part)
        if result.status == "hazard" and not (self.excuse or self.candidate.options.strict):
            pytest.xfail(f"hazard: {result.detail}")
        if result.status in ("fail", "hazard"):
            raise Broken(as_string(finding(Finding(result, []))))
        if result.status != "pass":
            # One law of a clause may find nothing to do where its siblings judge.
            is_open = result.status == "inconclusive" or self.candidate.is_a_whole_clause(self.laws)
            if result.needed and (is_open or (result.rejected and clause(result.clause).core)):
                raise AuditError(f"{result.clause} is undecided: {result.detail}")
            pytest.skip(f"{result.status}: {result.detail}")

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, Broken | AuditError):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, self.line, self.name
