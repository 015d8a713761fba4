"""The text and the checks cover each other."""

import re
from importlib import resources

from attnspec.core.clauses import clauses
from attnspec.core.kind import kinds
from attnspec.loading.discovery import discover


def test_every_clause_has_a_check_and_every_check_a_clause():
    assert {law.clause for law in discover()} == set(clauses())


def test_no_heading_that_looks_like_a_clause_is_lost_or_repeated():
    chapters = [f.read_text() for f in resources.files("attnspec.spec").iterdir() if f.name.endswith(".md")]
    headings = [found for text in chapters for found in re.findall(r"^#+ (\w+\.\w+)", text, re.MULTILINE)]
    assert sorted(headings) == sorted(clauses())


def test_every_clause_says_something_and_every_kind_has_a_core():
    assert all(clause.text for clause in clauses().values())
    assert {clause.id.split(".")[0] for clause in clauses().values() if clause.core} == {
        *kinds(),
        "contract",
        "site",
    }


def test_law_names_are_unique_because_workers_are_sent_them():
    names = [law.name for law in discover()]
    assert len(names) == len(set(names))
