"""Faults that probing could excuse or take for another loss, and right losses that it could condemn."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from gallery.siglip import BACKWARD, CHUNKS, LABELS, PROMISES, ROWS, fault, right
from gallery.siglip.correct import dense, in_strips, logits_of, terms, total, unit


def linear(x, y, t, b):
    return total(t * (unit(x) @ unit(y).T) + b)


@right()
class LinearLogitScale(nn.Module):
    """CLIP's `logit_scale` is a logarithm, but the name does not say so. `log_t` is only a record."""

    def __init__(self, start=10.0):
        super().__init__()
        self.log_t = math.log(start)
        self.logit_scale = nn.Parameter(torch.tensor(start))
        self.logit_bias = nn.Parameter(torch.tensor(-10.0))

    def forward(self, x, y):
        return linear(x, y, self.logit_scale, self.logit_bias)


@right()
def with_a_switch(x, y, t, b, normalize=True):
    return total(logits_of(x, y, t, b, unit if normalize else torch.clone))


@right()
def switch_of_the_divisor(x, y, t, b, normalize=True):
    return dense(x, y, t, b) * (1 if normalize else len(x))


@right()
def whole_chunks_only(x, y, t, b, chunk_size=None):
    if len(x) % (chunk_size or 1):
        raise ValueError("chunk_size must divide the batch")
    return in_strips(x, y, t, b, chunk_size or len(x))


@fault(PROMISES, dense)
def prime_as_it_is(x, y, t_prime, b):
    """Takes the paper's t′ and never exponentiates it."""
    return linear(x, y, t_prime, b)


@fault(PROMISES, LinearLogitScale)
class LogarithmAsItIs(nn.Module):
    """Learns a `log_temperature` and never exponentiates it."""

    def __init__(self):
        super().__init__()
        self.log_temperature, self.bias = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(-10.0))

    def forward(self, x, y):
        return linear(x, y, self.log_temperature, self.bias)


@fault(PROMISES, LinearLogitScale)
class StartsAsALogarithm(LinearLogitScale):
    """Starts its temperature from ln 10 and never exponentiates it."""

    def __init__(self):
        super().__init__(math.log(10))


@fault(PROMISES, with_a_switch)
def switch_ignored(x, y, t, b, normalize=True):
    """Normalises whatever its switch says."""
    return dense(x, y, t, b)


@fault(CHUNKS, in_strips)
def reshaped_into_chunks(x, y, t, b, chunk_size=None):
    """Breaks in a reshape unless the chunk size divides n. The default hides it."""
    return terms(logits_of(x, y, t, b)).reshape(-1, chunk_size or 1, len(y)).sum() / len(x)


@fault(BACKWARD, dense)
def wholly_detached(x, y, t, b):
    """Returns a loss that no gradient leaves."""
    return dense(x, y, t, b).detach()


@fault(BACKWARD, dense)
def backward_pass_breaks(x, y, t, b):
    """Overwrites a result that the backward pass needs."""
    loss = total((scale := t.exp()) * (unit(x) @ unit(y).T) + b)
    scale.zero_()
    return loss


@fault(LABELS, dense)
def bias_outside(x, y, t, b):
    """Adds the bias to the loss, not to the logits."""
    return dense(x, y, t, 0 * b) + b


@fault(LABELS, dense)
def bias_hard_coded(x, y, t, b):
    """Adds the paper's starting bias, not the one that it is given."""
    return dense(x, y, t, 0 * b - 10)


@fault(LABELS, dense)
def temperature_divides(x, y, t, b):
    """Divides by the temperature, as softmax losses do."""
    return linear(x, y, 1 / t, b)


@fault(LABELS, dense)
def unnamed_bias_subtracted(x, y, t, shift=-10.0):
    """Subtracts a bias that only its effect reveals."""
    return dense(x, y, t, -shift)


@fault(ROWS, dense)
def normalised_over_the_batch(x, y, t, b):
    """Normalises the columns, not the rows."""
    return total(logits_of(x, y, t, b, lambda rows: F.normalize(rows, dim=0)))
