"""Decoders that a careless probe would excuse, and right ones that a careless rule would condemn."""

import torch
from torch import nn
from torch.nn import functional as F

from gallery.decoder import LABELS, LEAK, LOST, POSITIONS, TAILS, fault, right
from gallery.decoder.correct import CONTEXT, HEADS, WIDTH, Nano, Plain, Rotary, SetsUpItsCache


@fault(LOST)
class LossAlwaysBreaks(Nano):
    """The logits are indexed by one dimension too many, so the loss raises on every call."""

    def loss(self, logits, targets, ignored):
        return logits.log_softmax(-1)[:, :, :, targets].mean()


@fault(LOST)
class SecondStepBreaks(Rotary):
    """It looks for each layer's past one place too far."""

    def recall(self, past, layer):
        return past[layer + 1]


@fault(LOST)
class MaskAlwaysBreaks(Rotary):
    """The padding mask is indexed as if it had a third dimension."""

    def hide(self, visible, real, documents):
        return visible if real is None else visible & real[:, 0, :].bool()


@fault(LOST)
class TypoInTraining(Plain):
    """The branch that trains names a variable that does not exist."""

    def embedded(self, tokens, positions):
        x = super().embedded(tokens, positions)
        return F.dropout(x, rate) if self.training else x  # noqa: F821


@fault(LOST)
class BackwardBreaks(Plain):
    """The softmax's result, which its backward pass needs, is changed in place."""

    def weights(self, scores, visible):
        return super().weights(scores, visible).mul_(visible)


@fault(LOST)
class WeightsAreDetached(Plain):
    """No gradient reaches the queries and the keys."""

    def weights(self, scores, visible):
        return super().weights(scores, visible).detach()


@fault(LOST)
class LossIsDetached(Nano):
    """The loss is cut off from its graph."""

    def loss(self, logits, targets, ignored):
        return super().loss(logits, targets, ignored).detach()


@fault(TAILS)
class BreaksOnOneLength(Plain):
    """A tail of one token after whole tiles of 16 is left out of the positions."""

    def embedded(self, tokens, positions):
        has_a_tail = tokens.size(1) > 1 and tokens.size(1) % 16 == 1
        return super().embedded(tokens, positions[:, :-1] if has_a_tail else positions)


@fault(TAILS)
class BreaksOnOneSample(Plain):
    """A squeeze drops a batch of one."""

    def embedded(self, tokens, positions):
        return super().embedded(tokens, positions).squeeze(0)


@fault(LEAK)
class GPTWithNoMask(Plain):
    """It is as bidirectional as an encoder, and its name says that it is causal."""

    def visible(self, queries, keys, layer):
        return (keys <= queries) | True


@right
class CropsToItsTable(Plain):
    def forward(self, tokens):
        return super().forward(tokens[:, -CONTEXT:])


@right
class TakesWholeBlocks(Plain):
    def forward(self, tokens):
        assert tokens.size(1) % 32 == 0
        return super().forward(tokens)


@right
class TrainsOnlyWithTargets(Plain):
    def forward(self, tokens, targets=None):
        logits = self.run(tokens)[0]
        return (logits, self.loss(logits, targets)) if self.training or targets is not None else logits


@right
class KeepsItsLoss(Plain):
    def forward(self, tokens, targets=None):
        logits = self.run(tokens)[0]
        self.last_loss = None if targets is None else self.loss(logits, targets)
        return logits


@right
class CountsItsSteps(Plain):
    """It is given its cache, and keeps its place in it by itself."""

    place = 0

    def forward(self, tokens, cache=None):
        positions = self.place + torch.arange(tokens.size(1))[None]
        logits, present = self.run(tokens, positions=positions, past=cache)
        if cache is not None:
            cache[:], self.place = present, self.place + tokens.size(1)
        return logits


@right
class RightPaddingOnly(Rotary):
    def hide(self, visible, real, documents):
        assert real is None or real[:, 0].all(), "pad on the right"
        return super().hide(visible, real, documents)


@fault(LOST)
class RightPaddingIsSeen(RightPaddingOnly):
    """With a mask, each token also sees the padding after it."""

    def hide(self, visible, real, documents):
        hidden = super().hide(visible, real, documents)
        return hidden if real is None else hidden | ~real.bool()[:, None, None]


@right
class StepsOnly(Rotary):
    def visible(self, queries, keys, layer):
        assert len(queries) in (1, len(keys)), "one token at a time after the prompt"
        return keys <= queries


@fault(POSITIONS)
class StepsMissTheFirstKey(StepsOnly):
    """It refuses chunks, and its single steps lose the first token."""

    def visible(self, queries, keys, layer):
        return super().visible(queries, keys, layer) & ((keys > 0) | (len(queries) == len(keys)))


@right
class SmallStaticCache(SetsUpItsCache):
    """It takes positions only once its cache is set, and that holds fewer tokens than its table."""

    setup_caches = None

    def set_kv_cache(self, batch_size, slots=40):
        self.slots = self.head.weight.new_zeros(2, 2, batch_size, HEADS, slots, WIDTH // HEADS)

    def forward(self, idx, input_pos=None):
        if input_pos is not None and self.slots is None:
            raise TypeError("set the cache first")
        return super().forward(idx, input_pos)


@fault(POSITIONS)
class StaticCacheLagsBehind(SmallStaticCache):
    """Each call after the first is written one slot too early."""

    def forward(self, idx, input_pos=None):
        return super().forward(idx, input_pos if input_pos is None else input_pos - (input_pos[0] > 1).long())


@right
class SmoothsItsLabels(Nano):
    """By a share that it does not declare."""

    def loss(self, logits, targets, ignored):
        return F.cross_entropy(logits.mT, targets, ignore_index=ignored, label_smoothing=0.1)


@fault(LABELS)
class SmoothsAndShiftsTwice(SmoothsItsLabels):
    """It declares its smoothing, and shifts targets that the caller shifted."""

    def __init__(self):
        super().__init__()
        self.label_smoothing = 0.1

    def loss(self, logits, targets, ignored):
        return super().loss(logits[:, :-1], targets[:, 1:], ignored)


@right
class NamesItsMask(Plain):
    def forward(self, tokens, keep_mask=None):
        return self.run(tokens, keep_mask)[0]


@fault(POSITIONS)
class KeepMaskBlocks(NamesItsMask):
    """The mask that is named for what it keeps hides that."""

    def forward(self, tokens, keep_mask=None):
        return self.run(tokens, keep_mask if keep_mask is None else keep_mask == 0)[0]


@right
class OddNames(Plain):
    def forward(self, tokens, answers=None, present=None):
        logits = self.run(tokens, present)[0]
        return logits if answers is None else (logits, self.loss(logits, answers))


@fault(POSITIONS)
class OddNameCountsPadding(OddNames):
    """A mask under an unknown name hides the padding, and the positions still count it."""

    def positions(self, keys, real, start):
        return super().positions(keys, None, start)


@right
class TakesPositions(Plain):
    def __init__(self):
        super().__init__()
        self.position_table = nn.Embedding(CONTEXT, WIDTH)

    def embedded(self, tokens, positions):
        return self.embed(tokens) + self.position_table(positions)

    def forward(self, tokens, position_ids=None):
        return self.run(tokens, positions=position_ids)[0]


@fault(POSITIONS)
class PositionsAreIgnored(TakesPositions):
    """It counts the positions itself, whatever it is given."""

    def forward(self, tokens, position_ids=None):
        return self.run(tokens)[0]
