"""The causes behind a wrong loss or a wrong cache, each confirmed on fresh tokens."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from attnspec.core.compare import Bounded, as_float64
from attnspec.diagnose.boundary import Boundary
from attnspec.diagnose.diagnoser import Diagnoser
from attnspec.diagnose.faults import FEWEST_WITNESSES, Fault, Witness, diagnosis_of, randomness
from attnspec.infer.attempt import fails
from attnspec.inside.layers import recording
from attnspec.kinds.decoder.cache import decode_in_parts
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.layers import bounded_outputs, outputs_of
from attnspec.kinds.decoder.leaks import assert_blind
from attnspec.kinds.decoder.loss import both_losses, labelled
from attnspec.kinds.decoder.subject import Decode

POISONED = "The logits of real tokens are NaN."


def fresh_cases(model: Decode, case: DecoderCase, count: int = FEWEST_WITNESSES) -> list[DecoderCase]:
    batch, steps = 3 if model.takes(case.but(batch=3)) else case.batch, range(1, count + 1)
    return [model.adapt(case.but(seed=case.seed + n, length=case.length + 2 + n, batch=batch)) for n in steps]


def faulty_losses(model: Decode, logits: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
    def mean(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        rows = logits.flatten(0, -2), targets.flatten()
        return F.cross_entropy(
            *rows, ignore_index=model.ignore_index, reduction=reduction, label_smoothing=model.smoothing
        )

    if model.conventions["targets"] == "shifted_inside":
        yield "The labels are not shifted, so each position predicts its own label.", mean(logits, targets)
        across = mean(logits.flatten(0, 1)[:-1], targets.flatten()[1:])
        yield "The shift comes after flattening, so a row's last position predicts the next row.", across
        logits, targets = logits[:, :-1], targets[:, 1:]
    yield "The targets are shifted twice.", mean(logits[:, :-1], targets[:, 1:])
    yield "The losses are summed, not averaged.", mean(logits, targets, "sum")
    yield "Ignored labels stay in the denominator.", mean(logits, targets, "none").mean()
    yield (
        "Rows weigh the same however many labels they count.",
        torch.stack([*map(mean, logits, targets)]).nanmean(),
    )
    yield "The softmax is applied twice.", mean(logits.softmax(-1), targets)
    raw = F.nll_loss(logits.mT, targets, ignore_index=model.ignore_index)
    yield "The likelihood is taken of raw logits, with no log-softmax.", raw


def wrong_loss(model: Decode, case: DecoderCase, _: Boundary) -> str | None:
    """Each witness is given the loss that each fault would have returned."""
    witnesses = []
    for fresh in fresh_cases(model, case, 2 * FEWEST_WITNESSES):  # some draws ignore no label that matters
        inputs = labelled(model, fresh, "targets")
        assert inputs.targets is not None
        faulty = dict(faulty_losses(model, model.logits(fresh, inputs.but(targets=None)), inputs.targets))
        witnesses.append(Witness(faulty, {"loss": both_losses(model, fresh, inputs)}))
    faults = [Fault(why, partial(loss_under, why)) for why in witnesses[0].given]
    return diagnosis_of(faults, witnesses)


def loss_under(why: str, faulty: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": faulty[why]}


def wrong_cache(model: Decode, case: DecoderCase, _: Boundary) -> str | None:
    def forgets(fresh: DecoderCase) -> bool:
        inputs, cut = model.inputs(fresh), fresh.length - 1
        cached, given = decode_in_parts(model, fresh, inputs, [0, cut, fresh.length])
        last = inputs[:, cut:]
        alone = model.logits(fresh, last)
        return fails(model.assert_same, fresh, cached[:, cut:], alone, last, given[:, cut:], "") is False

    for fresh in (case, *fresh_cases(model, case)):  # the cache is judged by a full pass that must be sound
        inputs = model.inputs(fresh)
        if is_poisoned(model, fresh):
            return POISONED
        assert_causal(model, fresh)
        assert_blind(model, fresh, inputs, ~inputs.is_real(), inputs.is_real(), "")
    if all(forgets(fresh.but(padding="")) for fresh in fresh_cases(model, case)):
        return "The cache is ignored: a cached step gives what its token gives alone."
    padded = fresh_cases(model, case.but(padding="left")) if case.padding else []
    if padded and all(step_sees_padding(model, fresh) for fresh in padded):
        return "With the cache, a single step sees the padding that the full pass hides."
    layers = {first_layer_off(model, fresh, model.inputs(fresh)) for fresh in fresh_cases(model, case)}
    if len(named := [layer for layer in layers if layer]) != 1:
        return None
    if all(stands_still(model, fresh.but(padding=""), named[0]) for fresh in fresh_cases(model, case)):
        return f"Positions do not advance with the cache, which first shows in the output of {named[0]}."
    return f"With the cache, the first layer to go wrong is {named[0]}."


def step_sees_padding(model: Decode, case: DecoderCase) -> bool:
    inputs, edges = model.inputs(case), [0, case.length - 1, case.length]
    others = model.rewritten(case, inputs, ~inputs.is_real())
    before, after = (decode_in_parts(model, case, x, edges)[0] for x in (inputs, others))
    return bool(fails(model.assert_same, case, after, before, inputs, inputs.places() == edges[1], ""))


def stands_still(model: Decode, case: DecoderCase, layer: str) -> bool:
    """Whether every single step has the same position, judged by the layer's output for the last one."""
    inputs, last = model.inputs(case), case.length - 1
    rewritten = model.rewritten(case, inputs, inputs.places() < last)
    shuffled = inputs.but(tokens=inputs.tokens[:, [*case.permutation(last).tolist(), last]])
    whole = bounded_outputs(model, case, inputs)[layer].map(lambda x: x[:, last:])

    def full(inputs: Inputs) -> Tensor:
        return outputs_of(model, case, inputs)[layer][:, -1:]

    def stepped(inputs: Inputs) -> Tensor:
        with recording(model.copy_in(case.dtype), inputs[:, last:].tokens.shape, latest=True) as outputs:
            decode_in_parts(model, case, inputs, list(range(case.length + 1)))
        return as_float64(outputs[layer])

    cached = whole.around(step := stepped(inputs))
    if whole.admits(step):
        return False
    if whole.admits(full(rewritten)):  # it comes before any attention, so it shows the position itself
        return cached.admits(full(Inputs(inputs.tokens[:, last:])))
    # Attention that reads the earlier tokens, but has lost their order.
    reads = not cached.admits(stepped(rewritten))
    return reads and cached.admits(stepped(shuffled)) and not whole.admits(full(shuffled))


def first_layer_off(model: Decode, case: DecoderCase, inputs: Inputs) -> str | None:
    whole = bounded_outputs(model, case, inputs)
    for cut in (case.length - 1, 1):  # the parts differ in length, so only the second is recorded
        with recording(model.copy_in(case.dtype), inputs[:, cut:].tokens.shape) as outputs:
            decode_in_parts(model, case, inputs, [0, cut, case.length])
        for name in filter(outputs.__contains__, whole):
            right = Bounded(whole[name].value[:, cut:], whole[name].bound)
            if not right.only(inputs.is_real()[:, cut:, None]).admits(as_float64(outputs[name])):
                return name
    return None


def wrong_prefix(model: Decode, case: DecoderCase, _: Boundary) -> str | None:
    for fresh in (case, *fresh_cases(model, case)):
        inputs = model.inputs(fresh)
        for cut in {1, fresh.length - 1}:
            assert_blind(model, fresh, inputs, inputs.places() >= cut, inputs.places() < cut, "")
    return "The logits depend on the length of the input, though not on the later tokens themselves."


def assert_causal(model: Decode, case: DecoderCase) -> None:
    inputs = model.inputs(case)
    for cut in range(max(1, case.length - 3), case.length):  # coarse positions confuse only some neighbours
        future = inputs.places() >= cut
        assert_blind(model, case, inputs, future, ~future, "")


def is_poisoned(model: Decode, case: DecoderCase) -> bool:
    inputs = model.inputs(case)
    return bool(model.logits(case, inputs)[inputs.is_real()].isnan().any())


def wrong_padding(model: Decode, case: DecoderCase, _: Boundary) -> str | None:
    def hides_nothing(fresh: DecoderCase) -> bool:
        inputs = model.inputs(fresh)
        real, logits = inputs.is_real(), model.logits(fresh, inputs)
        if logits.equal(model.logits(fresh, inputs.but(real=torch.ones_like(real)))):
            return True
        # The mask may still set the positions, so see if each row reads both ends of its padding.
        pads = (~real).sum(1, keepdim=True)
        right = Bounded(logits, model.noise(fresh, inputs)).only(real[..., None])
        ends = (model.rewritten(fresh, inputs, (inputs.places() == end) & ~real) for end in (0, pads - 1))
        moved = ((right.ratios(model.logits(fresh, other)) > 1).flatten(1).any(1) for other in ends)
        return all(rows.equal(pads[:, 0] > 0) for rows in moved)

    def is_as_alone(fresh: DecoderCase) -> bool:
        inputs = model.inputs(fresh := fresh.but(batch=1))
        real = inputs.is_real()
        assert_blind(model, fresh, inputs, ~real, real, "")
        alone, padded = Inputs(inputs.tokens[real][None]), model.logits(fresh, inputs)[real][None]
        everywhere = alone.is_real()
        return not fails(model.assert_same, fresh, padded, model.logits(fresh, alone), alone, everywhere, "")

    if is_poisoned(model, case):
        return POISONED
    left, right = (fresh_cases(model, case.but(padding=side)) for side in ("left", "right"))
    if all(map(hides_nothing, left)):
        return "The padding mask hides nothing."
    for fresh in left:  # a leak from the future moves the real tokens too
        assert_causal(model, fresh)
    if all(map(is_as_alone, right)) and not any(map(is_as_alone, left)):
        return (
            "Padding is hidden, but on the left it still moves the real tokens, as when positions count it."
        )
    return None


def wrong_packing(model: Decode, case: DecoderCase, _: Boundary) -> str | None:
    def follows_the_first_row(fresh: DecoderCase) -> bool:
        inputs = model.inputs(fresh)
        assert inputs.documents is not None
        first, logits = torch.arange(fresh.batch)[:, None] == 0, model.logits(fresh, inputs)
        others_merged, first_merged = (
            model.logits(fresh, inputs.but(documents=inputs.documents.where(kept, 1)))
            for kept in (first, ~first)
        )
        return others_merged.equal(logits) and not first_merged[1:].equal(logits[1:])

    if all(map(follows_the_first_row, fresh_cases(model, case))):
        return "Every row is masked with the first row's documents."
    return None


class DecoderDiagnoser(Diagnoser[Decode, DecoderCase]):
    def unsteadiness(self, case: DecoderCase) -> str | None:
        inputs = self.subject.inputs(case)
        return randomness(lambda seed: self.subject.logits(case.but(seed=seed, training=False), inputs))
