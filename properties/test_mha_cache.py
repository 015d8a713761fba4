"""Feeding a module through its cache changes nothing."""

from functools import partial

from attnspec import assert_within, assume, law
from attnspec.kinds.mha.cache import Feeder
from attnspec.kinds.mha.caching import wrong_cache
from attnspec.mha import mha_cases

# The law brings its own causal rule and positions.
cases = partial(
    mha_cases, needs="cache", context=None, causal=False, mask=None, positions=False, matrices="dense"
)
cached = partial(law, "mha.cache", cause=wrong_cache)


@cached(cases(split=["steps", "prefill", "chunks"], length=[2, 3, 5, 8, 17, 33, 70], draws=4))
@cached(cases(split="chunks", length=[17, 130], batch=2, padding=None, draws=0))
@cached(cases(split="steps", length=33, batch=2, padding=[None, "scattered"], draws=0))
def test_the_cache_equals_the_full_pass(module, case):
    feeder = Feeder.of(module, case)
    assume(feeder.case.length > 1)
    whole = feeder.scene()
    for edges in feeder.case.splits():
        cuts = edges[1:-1] if len(edges) < 8 else f"{edges[1]} and every later token"
        what = f"cached with cuts at {cuts}, output"
        assert_within(feeder.outputs(whole, edges), feeder.expected(whole, edges), what)
