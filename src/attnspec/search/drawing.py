"""The two things that Hypothesis does for an audit: it draws rows of values, and it shrinks one."""

import contextlib
from collections.abc import Callable
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from attnspec.core.cases import Axes

Row = dict[str, Any]
SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),  # not the user's own profile, nor the one for CI
    deadline=None,
    suppress_health_check=list(HealthCheck),
    verbosity=hypothesis.Verbosity.quiet,
)


def draw(axes: Axes, count: int, seed: int) -> list[Row]:
    rows: list[Row] = []

    # Indices stay below 100, where Hypothesis harvests no constants from the modules imported.
    @hypothesis.seed(seed)
    @hypothesis.settings(SETTINGS, max_examples=count, database=None, phases=[Phase.generate])
    @hypothesis.given(st.tuples(*(st.sampled_from(values) for values in axes.values())))
    def collect(values: tuple[Any, ...]) -> None:
        rows.append(dict(zip(axes, values, strict=True)))

    collect()
    return rows


def simplest(paths: Axes, fails: Callable[[Row], bool]) -> Row:
    """Each path lists a field's values, from the simplest to the one that is known to fail."""
    best: Row = {}

    @hypothesis.settings(SETTINGS, database=InMemoryExampleDatabase(), phases=[Phase.reuse, Phase.shrink])
    @hypothesis.seed(0)
    @hypothesis.given(st.tuples(*(st.integers(0, len(path) - 1) for path in paths.values())))
    def search(steps: tuple[int, ...]) -> None:
        if fails(row := {name: path[step] for (name, path), step in zip(paths.items(), steps, strict=True)}):
            best.update(row)  # Hypothesis ends by replaying its best
            raise StillFails

    with contextlib.suppress(StillFails):
        # A byte for each path picks its end. The failure is saved to the database, where `search` starts.
        search.hypothesis.fuzz_one_input(bytes(len(path) - 1 for path in paths.values()))  # type: ignore[attr-defined]
    with contextlib.suppress(StillFails):
        search()
    return best


class StillFails(Exception):
    pass
