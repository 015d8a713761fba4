"""Decoders that go wrong with padding or a cache."""

import torch

from gallery.decoder import EMPTY, LOST, POSITIONS, fault
from gallery.decoder.correct import FillsAList, KeepsItsCache, Rotary, Windowed


@fault(POSITIONS)
class PositionsFromThePad(FillsAList):
    """Learned positions are counted from the left padding."""

    def positions(self, keys, real, start):
        return super().positions(keys, None, start)


@fault(LOST)
class IgnoresPadding(Rotary):
    """The padding mask is accepted and hides nothing."""

    def hide(self, visible, real, documents):
        return visible


@fault(EMPTY)
class PaddingPoisons(Rotary):
    """Left padding sees no key and turns to NaN, which the next layer spreads."""

    def weights(self, scores, visible):
        return scores.masked_fill(~visible, -torch.inf).softmax(-1)


@fault(POSITIONS)
class StepsForgetPadding(Rotary):
    """A single step takes a shortcut that skips the padding mask."""

    def hide(self, visible, real, documents):
        return visible if len(visible) == 1 else super().hide(visible, real, documents)


@fault(POSITIONS)
class PositionsRestartInTheCache(KeepsItsCache):
    """Each call counts its positions from 0."""

    def positions(self, keys, real, start):
        return super().positions(keys, real, start) - start


@fault(POSITIONS)
class LayersShareACache(FillsAList):
    """Every layer reads the first layer's cache."""

    def recall(self, past, layer):
        return past[0]


@fault(POSITIONS)
class ChunksAreUnmasked(Rotary):
    """The causal mask is dropped whenever there is a past."""

    def visible(self, queries, keys, layer):
        return (keys <= queries) | (len(queries) < len(keys))


@fault(POSITIONS)
class StepsOutgrowTheWindow(Windowed):
    """A single step sees one key more than the window."""

    def visible(self, queries, keys, layer):
        return (keys <= queries) & (keys > queries - (13 if len(queries) == 1 else 12))


@fault(POSITIONS)
class CacheIsNeverRead(Rotary):
    """The cache is returned, accepted and ignored."""

    def run(self, tokens, real, past):
        return super().run(tokens, real)
