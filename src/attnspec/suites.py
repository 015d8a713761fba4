"""What the pytest plugin tests: a user's suites, and the subjects behind them."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attnspec.config import Entry
from attnspec.core.errors import AuditError
from attnspec.core.laws import Law
from attnspec.core.options import options_from
from attnspec.loading.discovery import laws_for
from attnspec.loading.examples import with_example
from attnspec.loading.targets import instantiate, load
from attnspec.report.model import Check, concluded, merged

if TYPE_CHECKING:
    from attnspec.core.subject import Subject


@dataclass(frozen=True)
class Suite:
    subject: Any
    options: dict[str, Any]


def suite(subject: Any = None, **options: Any) -> Suite:
    """One test for each clause, once it is assigned to a name in a test file.

    It takes what `audit` takes, on top of `[tool.attnspec]`. With no subject it tests every target there.
    """
    return Suite(subject, options)


class Candidate:
    """A subject under pytest. Collection only loads it; the first of its tests to run probes it."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.options = entry, options_from(**entry.options)

    @contextlib.contextmanager
    def at_home(self) -> Iterator[None]:
        from attnspec.run.inline import like_a_worker

        with (
            like_a_worker(self.options.device),
            contextlib.chdir(self.entry.root),
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield

    @cached_property
    def thing(self) -> Any:
        from attnspec.core.defaults import their_defaults
        from attnspec.run.bind import seed

        subject = self.entry.subject
        with self.at_home(), their_defaults():
            seed(self.options)
            thing = load(subject) if isinstance(subject, str) else subject
            self.options = with_example(self.options, thing)
            seed(self.options)  # the weights that `bind` builds
            return instantiate(thing)

    @cached_property
    def kind(self) -> str:
        from attnspec.run.bind import callable_as_usual, kind_of

        if self.options.kind:
            return self.options.kind
        thing = callable_as_usual(self.thing, self.options)
        with self.at_home():
            return kind_of(thing, self.options)

    @cached_property
    def laws(self) -> list[Law]:
        kind = self.kind  # loads the target with a seed, before a property file can import it without
        return laws_for(kind, self.options.properties)

    @cached_property
    def probed(self) -> "Subject | AuditError":
        from attnspec.run.bind import bind

        try:
            with self.at_home():
                return bind(self.thing, self.options)
        except AuditError as error:
            return error  # kept, so that the other tests do not probe again

    def check(self, laws: list[Law], part: int) -> Check:
        """The result of one part of some laws of one clause."""
        from attnspec.diagnose.grouping import diagnose
        from attnspec.run.check import check_part
        from attnspec.run.rivals import with_broken_promises

        if isinstance(subject := self.probed, AuditError):
            raise AuditError(str(subject))
        with self.at_home():
            result = merged([check_part(law, subject, part) for law in laws])
            if self.is_a_whole_clause(laws):
                result = concluded(result, self.options.require)
            known = [*self.laws, *laws]
            return diagnose(with_broken_promises([result], known, subject), known, subject)[0]

    def is_a_whole_clause(self, laws: list[Law]) -> bool:
        """Whether one test of these laws is all the testing that their clause gets."""
        known = {law.name: law for law in (*self.laws, *laws)}  # pytest may collect one that no audit loads
        siblings = [law for law in known.values() if law.clause == laws[0].clause]
        return len(laws) == sum(len(law.parts(self.options.effort)) for law in siblings)
