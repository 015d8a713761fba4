"""A subject's conventions and its parameters' roles, each with where it came from."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

from attnspec.core.options import require_one_of
from attnspec.core.reasons import Reason, Source


class Conventions(dict[str, str]):
    """The choices that a subject is held to. A choice that nothing settled reads as its first value."""

    def __init__(self, choices: Mapping[str, Collection[str]], *, heed_names: bool = True) -> None:
        super().__init__()
        self.choices, self.heed_names = choices, heed_names
        self.pinned_by: dict[str, Reason] = {}

    def __missing__(self, name: str) -> str:
        return next(iter(self.choices[name]))

    def pin(self, name: str, value: str, because: Reason) -> None:
        """The first pin stands, and the user's come first."""
        require_one_of(name, value, self.choices[name])
        ignored = because.source in (Source.DECLARATION, Source.API) and not self.heed_names
        if name not in self.pinned_by and not ignored:
            self[name], self.pinned_by[name] = value, because

    def candidates(self, name: str) -> list[str]:
        return [self[name]] if name in self.pinned_by else list(self.choices[name])

    @contextlib.contextmanager
    def supposing(self, **values: str) -> Iterator[None]:
        before = dict(self)
        self.update(values)
        try:
            yield
        finally:
            self.clear()
            self.update(before)

    def detect(self, name: str, misfit: Callable[[], float]) -> None:
        """Keep the candidate under which `misfit()` is least; the earliest wins a tie."""
        misfits = {}
        for candidate in self.candidates(name):
            self[name] = candidate
            misfits[candidate] = misfit()
        self[name] = min(misfits, key=misfits.__getitem__)


class Roles(dict[str, str]):
    """For each role, the parameter that plays it."""

    def __init__(self) -> None:
        super().__init__()
        self.because: dict[str, Reason] = {}  # for each parameter

    def assign(self, role: str, parameter: str, because: Reason) -> None:
        self[role], self.because[parameter] = parameter, because

    def is_the_users(self, parameter: str) -> bool:
        """Whether `--set role.` gave it a role, or left it at its default. No guess may change that."""
        return parameter in self.because and self.because[parameter].source is Source.USER
