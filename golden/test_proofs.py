"""The laws hold for all real values at small sizes, and a near miss of each does not.

A claim returns expressions that must all be zero. A proof reduces each to 0 with its symbols still free.
A refutation puts in fractions and finds one that is certainly not 0: failing to simplify would show nothing.
"""

from functools import partial

import pytest
from sympy import Matrix, Rational, cos, exp, expand, fraction, sin, symbols, together

from attnspec.golden import rotary, siglip
from attnspec.golden.attention import attend, causal_mask
from attnspec.golden.calculus import free_matrix
from attnspec.golden.multihead import attend_by_heads, column_blocks

# A swap and a rotation generate every permutation of three tokens.
ORDERS = ([1, 0, 2], [1, 2, 0])

X, Y = free_matrix("x", 3, 2), free_matrix("y", 3, 2)
WQ, WK, WV, WO = (free_matrix(name, 2, 2) for name in ("wq", "wk", "wv", "wo"))
LOG_TEMPERATURE, BIAS = symbols("t b", real=True)


def self_attention(x, mask):
    return attend(x * WQ, x * WK, x * WV, mask)["output"]


def weights_sum_to_one(lines=lambda weights: weights.tolist()):
    bias = free_matrix("bias", 3, 3)
    both = (attend(X, Y, Y, mask, bias)["weights"] for mask in (None, causal_mask(3)))
    return [sum(line) - 1 for weights in both for line in lines(weights)]


def permuting_tokens_permutes_outputs(mask=None):
    return Matrix([self_attention(X[order, :], mask) - self_attention(X, mask)[order, :] for order in ORDERS])


def the_future_cannot_change_the_past(lookahead=0):
    mask = Matrix(3, 3, lambda i, j: 1 if j <= i + lookahead else 0) if lookahead else causal_mask(3)
    rewritten = {cut: Matrix.vstack(X[:cut, :], Y[cut:, :]) for cut in (1, 2)}
    before = self_attention(X, mask)
    return Matrix([(self_attention(x, mask) - before)[:cut, :] for cut, x in rewritten.items()])


def fused_equals_separate(unpack=lambda fused: column_blocks(fused, 3)):
    separate = attend_by_heads(X * WQ, X * WK, X * WV, WO, heads=2)
    fused = attend_by_heads(*unpack(X * Matrix.hstack(WQ, WK, WV)), WO, heads=2)
    return fused["output"] - separate["output"]


def loss(x, y):
    return siglip.loss(x, y, LOG_TEMPERATURE, BIAS)


def swapping_towers_keeps_the_loss(swapped=lambda x, y: (y, x)):
    return [loss(*swapped(X, Y)) - loss(X, Y)]


def permuting_pairs_keeps_the_loss(both_towers=True):
    return [loss(X[order, :], Y[order, :] if both_towers else Y) - loss(X, Y) for order in ORDERS]


def flipping_a_label_negates_its_logit(negated=lambda logit: -logit):
    logits, labels = siglip.pair_logits(X, Y, LOG_TEMPERATURE, BIAS), siglip.pair_labels(3)
    differences = []
    for pair in range(len(logits)):
        other_logits, other_labels = logits.copy(), labels.copy()
        other_logits[pair], other_labels[pair] = negated(logits[pair]), -labels[pair]
        differences.append(
            siglip.sigmoid_loss(logits, other_labels) - siglip.sigmoid_loss(other_logits, labels)
        )
    return differences


HEADS = free_matrix("h", 2, 5)  # a query and a key, each with two pairs and a channel that stays
FREQUENCIES = symbols("f g", real=True)
I_AT, J_AT, SHIFT = symbols("i j n", real=True)


def turned(row, position, pairing, plane=rotary.plane):
    return rotary.turn(HEADS[row, :], [position], FREQUENCIES, pairing, plane=plane)


def a_score_depends_on_the_distance_alone(pairings=(("halves",) * 2, ("neighbours",) * 2), direction=1):
    def score(i, j, of_q, of_k):
        return turned(0, i, of_q).dot(turned(1, direction * j, of_k))

    differences = (score(I_AT + SHIFT, J_AT + SHIFT, *p) - score(I_AT, J_AT, *p) for p in pairings)
    return [difference.rewrite(exp) for difference in differences]


def turning_keeps_lengths(plane=rotary.plane):
    rows = (turned(0, I_AT, pairing, plane) for pairing in rotary.PAIRINGS)
    return [(row.dot(row) - HEADS[0, :].dot(HEADS[0, :])).rewrite(exp) for row in rows]


def the_pairings_differ_by_an_order_of_channels(order=(0, 2, 1, 3, 4)):
    as_halves = rotary.turn(HEADS[0, list(order)], [I_AT], FREQUENCIES, "halves")
    return as_halves - turned(0, I_AT, "neighbours")[0, list(order)]


LAWS = [
    a_score_depends_on_the_distance_alone,
    turning_keeps_lengths,
    the_pairings_differ_by_an_order_of_channels,
    weights_sum_to_one,
    permuting_tokens_permutes_outputs,
    the_future_cannot_change_the_past,
    fused_equals_separate,
    swapping_towers_keeps_the_loss,
    permuting_pairs_keeps_the_loss,
    flipping_a_label_negates_its_logit,
]

NEAR_MISSES = {
    "keys_can_turn_backwards": partial(a_score_depends_on_the_distance_alone, direction=-1),
    "keys_can_have_another_pairing": partial(a_score_depends_on_the_distance_alone, [rotary.PAIRINGS]),
    "a_turn_needs_no_minus_sign": partial(
        turning_keeps_lengths, lambda angle: Matrix([[cos(angle), sin(angle)], [sin(angle), cos(angle)]])
    ),
    "the_pairings_are_the_same": partial(the_pairings_differ_by_an_order_of_channels, range(5)),
    "columns_sum_to_one": partial(weights_sum_to_one, lambda weights: weights.T.tolist()),
    "causal_attention_is_equivariant": partial(permuting_tokens_permutes_outputs, causal_mask(3)),
    "one_key_too_many_is_still_causal": partial(the_future_cannot_change_the_past, lookahead=1),
    "fused_columns_can_be_read_interleaved": partial(
        fused_equals_separate, lambda fused: [fused[:, start::3] for start in range(3)]
    ),
    "towers_can_swap_one_pair_alone": partial(
        swapping_towers_keeps_the_loss,
        lambda x, y: (Matrix([y[0, :], x[1:, :]]), Matrix([x[0, :], y[1:, :]])),
    ),
    "one_tower_can_be_permuted_alone": partial(permuting_pairs_keeps_the_loss, both_towers=False),
    "flipping_a_label_negates_only_the_similarity": partial(
        flipping_a_label_negates_its_logit, lambda logit: BIAS - (logit - BIAS)
    ),
}


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
def test_the_law_holds_for_free_symbols(law):
    # Every denominator is a sum of exponentials or the length of a row, so only the numerators matter.
    assert {expand(fraction(together(difference))[0]) for difference in law()} == {0}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_the_near_miss_has_an_exact_counterexample(name):
    differences = Matrix(NEAR_MISSES[name]())
    free = sorted(differences.free_symbols, key=str)
    point = {symbol: Rational((-1) ** i * (i % 5 + 1), 4) for i, symbol in enumerate(free)}
    # Strict evaluation raises unless it can vouch for its digits, so a zero in disguise refutes nothing.
    assert any(difference.xreplace(point).evalf(strict=True) != 0 for difference in differences)
