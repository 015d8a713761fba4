"""The loss and its gradients in float64, one block of pairs at a time, with the derivatives written out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from attnspec.core.compare import as_float64
from attnspec.kinds.siglip.cases import Batch


def softplus(value: Tensor) -> Tensor:
    return torch.logaddexp(value, torch.zeros_like(value))


class Tower:
    def __init__(self, rows: Tensor, normalise: bool) -> None:
        rows = as_float64(rows)
        self.normalise = normalise
        self.length = rows.square().sum(-1, keepdim=True).sqrt() if normalise else rows.new_ones(len(rows), 1)
        self.unit = rows / self.length

    def pull_back(self, d_unit: Tensor) -> Tensor:
        """Normalising removes the part of a gradient that would only change the row's length."""
        if not self.normalise:
            return d_unit
        return (d_unit - self.unit * (self.unit * d_unit).sum(-1, keepdim=True)) / self.length


class Exact:
    """The pairs of some `rows` of x with some `columns` of y. Every result is a sum over such blocks."""

    def __init__(self, batch: Batch, conventions: Mapping[str, str], rows: slice, columns: slice) -> None:
        inside, logarithmic = conventions["normalisation"] == "inside", conventions["temperature"] == "log"
        self.rows, self.columns = rows, columns
        self.x, self.y = Tower(batch.x[rows], inside), Tower(batch.y[columns], inside)
        self.n, self.width = batch.x.shape
        temperature, self.bias = as_float64(batch.temperature), as_float64(batch.bias)
        self.t = temperature.exp() if logarithmic else temperature
        self.t_slope = self.t if logarithmic else torch.ones_like(self.t)
        index = torch.arange(self.n)
        self.matches = (index[rows, None] == index[columns]).double()
        self.labels = 2 * self.matches - 1
        self.cosines = self.x.unit @ self.y.unit.T
        self.logits = self.t * self.cosines + self.bias
        self.wrongness = -self.labels * self.logits
        self.terms = softplus(self.wrongness)
        self.loss = self.terms.sum() / self.n

    def gradients(self) -> dict[str, Tensor]:
        """Those of the towers are with respect to the unit rows."""
        d_logits = -self.labels * self.wrongness.sigmoid() / self.n
        return {
            "x": self.t * (d_logits @ self.y.unit),
            "y": self.t * (d_logits.T @ self.x.unit),
            "temperature": self.t_slope * (d_logits * self.cosines).sum(),
            "bias": d_logits.sum(),
        }
