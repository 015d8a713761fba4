"""Decoders in which a position sees what it should not."""

import torch
from torch import nn
from torch.nn import functional as F

from gallery.decoder import INEXACT, LEAK, LOST, POSITIONS, TAILS, fault
from gallery.decoder.correct import WIDTH, Experts, Packed, Plain, Rotary


@fault(LEAK)
class OneAheadInTheSecondLayer(Plain):
    """The second layer's mask is one key too wide."""

    def visible(self, queries, keys, layer):
        return keys <= queries + layer


@fault(INEXACT)
class FaintLeak(Plain):
    """Hidden scores are lowered by 30, which leaks far below the rounding noise."""

    def weights(self, scores, visible):
        return (scores - 30 * ~visible).softmax(-1)


@fault(TAILS)
class LeaksInLongInputs(Rotary):
    """Positions are compared in bfloat16, which confuses neighbours past 256."""

    def visible(self, queries, keys, layer):
        return keys.bfloat16() <= queries.bfloat16()


@fault(LEAK)
class ScaledByLength(Plain):
    """The scores are scaled by the length of the whole input."""

    def weights(self, scores, visible):
        return super().weights(scores * (1 + scores.size(-1) / 1000), visible)


@fault(LOST)
class UnmaskedInTraining(Plain):
    """The causal mask is applied in eval mode alone."""

    def visible(self, queries, keys, layer):
        return (keys <= queries) | self.training


@fault(LOST)
class PaddingReplacesTheCausalMask(Rotary):
    """A padding mask takes the causal mask's place."""

    def hide(self, visible, real, documents):
        return super().hide(visible | (real is not None), real, documents)


@fault(LOST)
class DropoutInEval(Plain):
    """Functional dropout is never told of eval mode."""

    def weights(self, scores, visible):
        return F.dropout(super().weights(scores, visible), 0.1)


@fault(LEAK)
class NormalisedOverTheBatch(Plain):
    """The embeddings are centred over the samples."""

    def embedded(self, tokens, positions):
        x = super().embedded(tokens, positions)
        return x - x.mean(0) / 10


@fault(LEAK)
class BatchNormInTraining(Plain):
    """Batch normalisation pools over time while it trains."""

    def __init__(self):
        super().__init__()
        self.pooled = nn.BatchNorm1d(WIDTH)

    def embedded(self, tokens, positions):
        return self.pooled(super().embedded(tokens, positions).mT).mT


@fault(LEAK)
class ExpertsOverflow(Experts):
    """Each expert drops the tokens of the batch beyond its capacity."""

    @staticmethod
    def admit(chosen):
        return chosen & (chosen.flatten().cumsum(0).view_as(chosen) <= chosen.numel() // 3 + 1)


@fault(LEAK)
class SeesOnlyItself(Plain):
    """The mask is the diagonal."""

    def visible(self, queries, keys, layer):
        return torch.eq(keys, queries)


@fault(POSITIONS)
class DocumentsOfTheFirstRow(Packed):
    """Every row is masked with the first row's documents."""

    def hide(self, visible, real, documents):
        return super().hide(visible, real, None if documents is None else documents[:1])
