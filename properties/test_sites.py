"""The laws of each attention site in a module or a model. `attnspec.inside.sites` does the measuring."""

from attnspec import Bounded, assert_within, assume, law
from attnspec.core.errors import Undecided
from attnspec.core.trial import remark
from attnspec.decoder import decoder_cases
from attnspec.inside.sites.inspection import RULES, folded
from attnspec.inside.sites.site import OTHER
from attnspec.kinds.mha.inside import other_mixer
from attnspec.mha import mha_cases

# All the laws get the same few cases, so that each is recorded once. No head count or width is 17.
ONE = {"needs": "sites", "sites": True, "seed": 0, "draws": 0}
BARE = ONE | {
    "mask": None,
    "padding": None,
    "matrices": "dense",
    "positions": False,
    "causal": False,
    "context": None,
}
SHORT, LONG = {"batch": 2, "length": 17}, {"batch": 1, "length": 70}
EVERY_CALL = (
    mha_cases(**BARE | SHORT),
    mha_cases(**BARE | SHORT | {"context": 7, "needs": "sites context"}),
    mha_cases(**BARE | SHORT | {"causal": True, "mask": "each"}),
    decoder_cases(**ONE, **SHORT),
)
FAR = (mha_cases(**BARE | LONG), decoder_cases(**ONE, **LONG))  # where a slow angle or a window shows
FILLING = decoder_cases(**ONE | SHORT | {"needs": "sites cache", "split": "prefill"})  # a cache, in one call
OBLONG = mha_cases(**BARE, batch=3, length=8)  # as a grid, 17 tokens are one row
MOVED = (
    mha_cases(**BARE | SHORT | {"positions": True, "needs": "sites positions"}),
    decoder_cases(**ONE | {"needs": "sites beyond"}, batch=1, length=17, beyond=True),
)


def site_law(clause, *spaces):
    def attach(body):
        for cases in spaces:
            law(clause, cases)(body)
        return body

    return attach


@site_law("site.sources", *EVERY_CALL, FILLING)
def test_queries_keys_and_values_have_their_own_weights(subject, case):
    subject.inspect(case).require("sources")


@site_law("site.tokens", *EVERY_CALL, OBLONG)
def test_no_reshape_mixes_the_tokens(subject, case):
    subject.inspect(case).require("tokens")


@site_law("site.heads", *EVERY_CALL)
def test_heads_are_grouped_alike_and_joined_in_order(subject, case):
    subject.inspect(case).require("heads")


@site_law("site.weights", *EVERY_CALL, *FAR)
def test_the_weights_are_the_softmax_over_the_keys(subject, case):
    subject.inspect(case).require("form")
    subject.inspect(case).require("weights")


@site_law("site.positions", *EVERY_CALL, *FAR, *MOVED)
def test_queries_and_keys_turn_alike_and_as_declared(subject, case):
    subject.inspect(case).require("positions")


@site_law("site.scale", *EVERY_CALL, *FAR)
def test_the_scores_have_the_scale_that_is_owed(subject, case):
    subject.inspect(case).require("scale")


@site_law("site.visibility", EVERY_CALL[-1], FAR[-1])
def test_a_layer_of_a_decoder_sees_its_past_or_its_window(subject, case):
    subject.inspect(case).require("visibility")


@site_law("site.bias", *EVERY_CALL)
def test_a_bias_of_positions_follows_their_offset(subject, case):
    subject.inspect(case).require("bias")


@law("site.bias", mha_cases(**BARE | SHORT | {"mask": "bias", "needs": "sites bias"}))
def test_a_bias_that_it_is_given_is_added_to_the_scaled_scores(module, case):
    bias = module.scene(case).bias[0, 0].double()
    with_it, without = module.inspect(case), module.inspect(case.but(mask=None))
    assume(module.rests_on_sites and len(with_it.sites) == len(without.sites) > 0)
    first, plain = with_it.sites[0].weighing, without.sites[0].weighing  # later ones get other tokens
    assume(first.at_rest.shape[1:] == bias.shape and not first.mixes_heads)
    added = (first.at_rest / plain.at_rest).log()
    added = added - (added - bias).gather(-1, first.anchor)  # a softmax hides what a whole row shares
    # The calls are recorded in float32, so this bias is theirs rounded to the case's dtype.
    allowed = 2 * first.rounding(8) + 2 * module.precision(case.torch_dtype).u * bias.abs().max()
    assert_within(added, Bounded(bias.expand_as(added), allowed).only(first.visible & plain.visible), "bias")


@site_law("site.waste", *EVERY_CALL)
def test_no_weight_is_idle_and_no_result_is_thrown_away(subject, case):
    subject.inspect(case).require("waste")


@site_law("site.judged", *EVERY_CALL, *FAR)
def test_every_layer_was_found_and_judged(subject, case):
    inspection = subject.inspect(case)
    if not subject.rests_on_sites:
        return remark("the formula judges the whole module too")
    if unseen := inspection.unseen():
        raise Undecided(f"no attention was found in {folded(call.path or 'it' for call in unseen)}. {OTHER}")
    if not inspection.sites:
        raise Undecided(f"no attention was found in it. {OTHER}")
    for rule in RULES:
        inspection.require_decided(rule)
    return None


@law("site.judged", EVERY_CALL[0])
def test_nothing_unknown_mixes_its_tokens(module, case):
    shape = module.caller.spelling.shape
    assume(module.rests_on_sites and shape.rank == 1 and not (module.is_pooled or shape.patterned))
    if step := other_mixer(module.inspect(case), case.batch * case.length):
        where = f" at {step.lines[0]}" if step.lines else ""
        raise Undecided(
            f"something mixes its tokens besides the attention that was found: {step.name}{where}. {OTHER}"
        )
