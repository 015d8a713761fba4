"""A decoder that is given positions uses them."""

import torch

from attnspec import law
from attnspec.core.errors import Violation
from attnspec.decoder import decoder_cases
from attnspec.kinds.decoder.masks import part_for_positions


@law(
    "decoder.positions",
    decoder_cases(needs="positions", positions=True, length=[8, 17, 70], batch=[2, 3, 1], draws=0),
)
def test_given_positions_are_used(model, case):
    inputs = model.inputs(case)
    counted, everywhere = model.logits(case, inputs), inputs.is_real()
    if not model.requires("positions"):
        plain = inputs.but(positions=None)
        what = "given the positions 0, 1, 2, …, logits"
        model.assert_same(case, counted, model.logits(case, plain), plain, everywhere, what)
    if model.writes_at_positions():
        return
    # Positions that sometimes stand still differ from row to row, and stay inside any table.
    advances = case.draw(torch.arange(2), "positions")
    advances[:, :2] = 0
    slowed = inputs.but(positions=advances.cumsum(1))
    logits = model.logits(case, slowed)
    if logits.equal(counted) and (part := part_for_positions(model)):
        raise Violation(
            "other positions give the very same logits",
            diagnosis=f"The positions that it is given are ignored, though {part} encodes positions. "
            "If that is intended, pass --set without=positions.",
        )
    if model.conventions["positions"] == "per_row":
        alone = model.logits(case, slowed[-1:])
        model.assert_same(case, logits[-1:], alone, slowed, everywhere[-1:], "the last row's logits")
