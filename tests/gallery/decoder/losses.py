"""Decoders whose loss does not follow from their logits."""

import torch
from torch.nn import functional as F

from gallery.decoder import LABELS, fault
from gallery.decoder.correct import Nano, Rotary


@fault(LABELS)
class ShiftedTwice(Nano):
    """Targets that the caller shifted are shifted again."""

    def loss(self, logits, targets, ignored):
        return super().loss(logits[:, :-1], targets[:, 1:], ignored)


@fault(LABELS)
class NeverShifted(Rotary):
    """Each position is trained to predict its own label."""

    def shifted_loss(self, logits, labels):
        return self.loss(logits, labels)


@fault(LABELS)
class TargetsCrossRows(Rotary):
    """The shift comes after flattening, so a row's last position predicts the next row's first label."""

    def shifted_loss(self, logits, labels):
        return F.cross_entropy(logits.flatten(0, 1)[:-1], labels.flatten()[1:])


@fault(LABELS)
class MeanOfMeans(Rotary):
    """Rows weigh the same however many labels they count."""

    def loss(self, logits, targets):
        rows = [F.cross_entropy(*row) for row in zip(logits, targets, strict=True)]
        return torch.stack(rows).nanmean()


@fault(LABELS)
class CountsIgnoredLabels(Nano):
    """Ignored labels stay in the denominator."""

    def loss(self, logits, targets, ignored):
        return F.cross_entropy(logits.mT, targets, ignore_index=ignored, reduction="none").mean()


@fault(LABELS)
class NoLogSoftmax(Nano):
    """The negative log-likelihood is taken of raw logits."""

    def loss(self, logits, targets, ignored):
        return F.nll_loss(logits.mT, targets, ignore_index=ignored)
