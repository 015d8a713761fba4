"""Ways in which a loss with the right formula still lets its user down."""

from attnspec import assert_within, assume, law
from attnspec.kinds.siglip.training import ALIGNED, DoesNotLearn, recall_after_training
from attnspec.siglip import siglip_cases

PLAIN = {"lengths": "unit", "float32_scalars": False, "draws": 0}
SEPARATED = {"n": [1, 2, 8], "width": 8, "rows": "axes", "t": [40.0, 100.0], "bias": [-20.0, -50.0]}
TRAINING = {"dtype": "float32", "n": 64, "width": 16, "rows": "normal", "t": 10.0, "bias": -10.0}
CANCELS = "A tiny loss keeps only its absolute accuracy, as when large terms cancel."


@law("siglip.tiny_loss", siglip_cases(**SEPARATED, **PLAIN, pairs=True), cause=CANCELS)
def test_a_tiny_loss_keeps_its_relative_accuracy(loss, case):
    batch = loss.batch(case)
    expected, actual = loss.expect(batch), loss(batch).loss
    assume(expected.loss.admits(actual))  # anything worse is for siglip.loss to report
    assert_within(actual, expected.loss_without_cancellation(), "loss")


@law(
    "siglip.training",
    siglip_cases(needs="backward own_scalars", grad="all", trains=True, **TRAINING, **PLAIN),
)
def test_training_from_the_modules_own_start_aligns_the_pairs(loss, case):
    assume(case.n >= TRAINING["n"] and case.width >= TRAINING["width"])
    if (recall := recall_after_training(loss, case, loss.start)) > ALIGNED:
        return
    paper = loss.batch(case)
    remedy = recall_after_training(loss, case, {name: getattr(paper, name).item() for name in loss.start})
    assume(remedy > ALIGNED)  # otherwise the start is not to blame
    raise DoesNotLearn(
        f"after training from its own starting values, recall@1 on fresh pairs is {recall:.3f}",
        diagnosis="Start from the paper's values, t = 10 (t′ = log 10) and b = -10. "
        f"With nothing else changed, they reach recall@1 {remedy:.3f}.",
    )
