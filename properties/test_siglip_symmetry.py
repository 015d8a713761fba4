"""What the loss cannot tell apart. Each law compares two of the subject's own answers."""

from attnspec import assert_within, assume, law
from attnspec.siglip import siglip_cases

SEVERAL = [2, 3, 8, 17, 65]


def assert_same_loss(loss, batch, other, what):
    expected = loss.again(batch, other)
    assert_within(loss(other).loss, expected, f"the loss {what}")


@law("siglip.swap", siglip_cases(n=SEVERAL, draws=30))
def test_swapping_the_towers_changes_nothing(loss, case):
    batch = loss.batch(case)
    assert_same_loss(loss, batch, batch.but(x=batch.y, y=batch.x), "with the towers swapped")


@law("siglip.permutation", siglip_cases(n=SEVERAL, draws=30))
def test_permuting_both_towers_alike_changes_nothing(loss, case):
    batch, order = loss.batch(case), case.permutation(case.n)
    assert_same_loss(loss, batch, batch.but(x=batch.x[order], y=batch.y[order]), "with the pairs permuted")


@law("siglip.label_flip", siglip_cases(n=2, draws=30))
def test_flipping_the_labels_equals_negating_the_logits(loss, case):
    assume(case.n == 2)
    batch = loss.batch(case)
    flipped, negated = batch.but(y=batch.y.flip(0)), batch.but(y=-batch.y, bias=-batch.bias)
    assert_same_loss(loss, flipped, negated, "with the logits negated")


@law("siglip.row_length", siglip_cases(needs="normalises", lengths="stretched", draws=30))
def test_the_length_of_a_row_changes_nothing(loss, case):
    batch, stretched = loss.batch(case.but(lengths="unit")), loss.batch(case)
    assert_same_loss(loss, batch, stretched, "with the rows stretched")
