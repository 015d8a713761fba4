"""The exact multi-head trace holds for each subject that can take it."""

from dataclasses import replace

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.traces import traces
from attnspec.kinds.mha.oracle import Design, multi_head
from attnspec.mha import Scene, mha_cases

TRACES = traces("mha")


def design_of(trace):
    return Design(heads=trace.options["heads"], kv_heads=trace.options["heads"])


def replayed(trace, dtype):
    """The inputs, the oracle's answer, and the exact one. Rounding the inputs at most doubles the bound."""
    scene = Scene(x=trace.inputs["x"].to(dtype)[None])
    weights = {role: trace.inputs[f"w{role}"].to(dtype) for role in "qkvo"}
    oracle = multi_head(scene, weights, design_of(trace))
    return scene, weights, oracle, Bounded(trace.steps["output"][None], 2 * oracle.bound)


PLAIN = {
    "batch": 1,
    "length": 3,
    "causal": False,
    "matrices": "selecting",
    "positions": False,
    "formula": True,
}
PLAIN |= dict.fromkeys(("context", "mask", "padding"))


@law("mha.traces", mha_cases(needs="formula non_causal self", trace=list(TRACES), **PLAIN, draws=0))
def test_the_subject_gives_the_trace(module, case):
    formula = module.fitted()
    scene, weights, _, exact = replayed(TRACES[case.trace], case.torch_dtype)
    assume(not case.causal and replace(formula.design, table_roundoff=0) == design_of(TRACES[case.trace]))
    assume(
        all(role in formula.places and formula.places[role].shape == w.shape for role, w in weights.items())
    )
    assert_within(formula(case, scene, weights), exact)
