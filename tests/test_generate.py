"""The cases reach what they promise, follow from the seed alone, and shrink."""

import json
import subprocess
import sys
from itertools import combinations, product

import pytest
import torch

from attnspec.attention import attention_cases
from attnspec.impl.attention import attention
from attnspec.loading.discovery import discover
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker
from attnspec.search.covering import covered, generate
from support import bound, check_clause

SMALL = {"group": 1, "keys": [1, 2, 5], "queries": [None, 3], "width": [1, 8], "draws": 0}


def test_every_pair_of_values_is_reached():
    space = attention_cases(**SMALL, mask=[None, "left"], scale=[None, 0.5], pairs=True)
    cases = generate(space, bound(attention), "pairs")
    for (a, these), (b, those) in combinations(covered(space).items(), 2):
        assert {(getattr(case, a), getattr(case, b)) for case in cases} == set(product(these, those))


def test_every_value_is_reached():
    space = attention_cases(**SMALL, scale=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    cases = generate(space, bound(attention), "values")
    for name, values in covered(space).items():
        assert {getattr(case, name) for case in cases} == set(values)


def test_seeds_differ():
    space = attention_cases()
    assert generate(space, bound(attention, seed=1), "x") != generate(space, bound(attention, seed=2), "x")


def test_no_axis_is_long_enough_for_hypothesis_to_mix_in_harvested_constants():
    axes = [values for law in discover() for values in {**law.cases.axes, **law.cases.case.ladders}.values()]
    assert max(map(len, axes)) < 100


@pytest.mark.slow
def test_a_seed_gives_the_same_cases_whatever_is_imported(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(-300, 300))}\n")
    script = """
import json, sys
from attnspec.attention import attention_cases
from attnspec.run.bind import bind
from attnspec.search.covering import generate
from attnspec.core.options import Options
from attnspec.impl.attention import attention
for _ in range(2):
    cases = generate(attention_cases(draws=100), bind(attention, Options()), "x")
    print(json.dumps([case.recipe() for case in cases]))
    import constants
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    before, after = map(json.loads, ran.stdout.splitlines())
    assert before == after and len(before) > 90


def test_a_forced_case_shrinks_to_the_boundary_of_its_fault():
    def drops_the_tail(q, k, v):
        return attention(q, k[..., :32, :], v[..., :32, :])

    found = check_clause(drops_the_tail, "attention.output").counterexample["case"]
    assert found["keys"] == 33
    assert found["queries"] == 1 and not {"batch", "kv_heads", "group"} & found.keys()


def test_a_subject_that_reseeds_torch_does_not_change_the_cases():
    seen = {True: [], False: []}
    law = next(law for law in discover() if law.clause == "attention.output")

    def recorder(reseed):
        def subject(q, k, v):
            seen[reseed].append(float(v.double().sum()))
            if reseed:
                torch.manual_seed(0)
            return attention(q, k, v)

        return subject

    for reseed in seen:
        subject = bound(recorder(reseed))
        seen[reseed].clear()  # how long it was probed depends on its pace
        with like_a_worker():
            check(law, subject)
    assert seen[True] == seen[False] != []
