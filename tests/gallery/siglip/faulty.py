"""Losses with one fault each."""

import torch
from torch.nn import functional as F

from gallery.siglip import BACKWARD, CHUNKS, DIVISOR, HAZARD, LABELS, PRECISION, RANGE, ROWS, fault
from gallery.siglip.correct import Chunked, dense, in_strips, logits_of, terms, total, unit


@fault(DIVISOR, dense)
def mean_over_pairs(x, y, t, b):
    """Divides by n², not n."""
    return terms(logits_of(x, y, t, b)).mean()


@fault(DIVISOR, dense)
def never_divided(x, y, t, b):
    """Sums and does not divide."""
    return terms(logits_of(x, y, t, b)).sum()


@fault(DIVISOR, dense)
def matches_twice(x, y, t, b):
    """Adds the matches to a sum that already holds them."""
    logits = logits_of(x, y, t, b)
    return total(logits) + terms(logits).diagonal().mean()


@fault(DIVISOR, dense)
def upper_triangle(x, y, t, b):
    """Takes the logits to be symmetric and sums half of them."""
    return terms(logits_of(x, y, t, b)).triu().sum() / len(x)


@fault(LABELS, dense)
def bias_subtracted(x, y, t, b):
    """Follows the paper's displayed equation, whose bias has the other sign."""
    return dense(x, y, t, -b)


@fault(LABELS, dense)
def bias_ignored(x, y, t, b):
    """Takes a bias and never adds it."""
    return dense(x, y, t, 0 * b)


@fault(LABELS, dense)
def bias_scaled(x, y, t, b):
    """Adds the bias before the temperature multiplies."""
    return dense(x, y, t, t.exp() * b)


@fault(LABELS, dense)
def zero_one_labels(x, y, t, b):
    """Multiplies by labels of 0 and 1, not -1 and 1."""
    return -F.logsigmoid(torch.eye(len(x)) * logits_of(x, y, t, b)).sum() / len(x)


@fault(ROWS, dense)
def one_tower_normalised(x, y, t, b):
    """Normalises x and not y."""
    return total(t.exp() * (unit(x) @ y.T) + b)


@fault(ROWS, dense)
def large_guard(x, y, t, b):
    """Leaves rows shorter than 0.1 short."""
    return total(logits_of(x, y, t, b, lambda rows: F.normalize(rows, dim=-1, eps=0.1)))


@fault(RANGE, dense)
def logits_clamped(x, y, t, b):
    """Clamps the logits to ±80."""
    return total(logits_of(x, y, t, b).clamp(-80, 80))


@fault(RANGE, dense)
def log_of_sigmoid(x, y, t, b):
    """The sigmoid underflows before its logarithm is taken."""
    return -((2 * torch.eye(len(x)) - 1) * logits_of(x, y, t, b)).sigmoid().log().sum() / len(x)


@fault(PRECISION, dense)
def bfloat16_logits(x, y, t, b):
    """Rounds the logits to bfloat16 whatever the input."""
    return total(logits_of(x, y, t, b).bfloat16().to(x.dtype))


@fault(CHUNKS, in_strips)
def tail_dropped(x, y, t, b):
    """Leaves out a last chunk that is shorter than 1,024 rows."""
    whole = len(x) // 1024 * 1024 or len(x)
    return terms(logits_of(x[:whole], y, t, b)).sum() / len(x)


@fault(CHUNKS, in_strips)
def chunk_labels_restart(x, y, t, b):
    """Every chunk of 512 rows looks for its matches in the first columns."""
    return sum(terms(logits_of(rows, y, t, b)).sum() for rows in x.split(512)) / len(x)


@fault(CHUNKS, in_strips)
def mean_of_chunk_means(x, y, t, b, chunk_size=None):
    """A short last chunk weighs as much as a full one. The default hides it."""
    strips = terms(logits_of(x, y, t, b)).sum(-1).split(chunk_size or len(x))
    return torch.stack([strip.mean() for strip in strips]).mean()


@fault(CHUNKS, in_strips)
def diagonal_blocks_only(x, y, t, b):
    """Each chunk of 128 meets only its own mismatches."""
    pairs = zip(x.split(128), y.split(128), strict=True)
    return sum(terms(logits_of(*pair, t, b)).sum() for pair in pairs) / len(x)


@fault(BACKWARD, dense)
def lengths_detached(x, y, t, b):
    """No gradient flows through the rows' lengths."""
    return total(logits_of(x, y, t, b, lambda rows: rows / rows.norm(dim=-1, keepdim=True).detach()))


@fault(BACKWARD, dense)
def text_detached(x, y, t, b):
    """The second tower gets no gradient."""
    return dense(x, y.detach(), t, b)


@fault(BACKWARD, dense)
def temperature_detached(x, y, t, b):
    """The temperature gets no gradient."""
    return dense(x, y, t.detach(), b)


@fault(BACKWARD, dense)
def bias_gradient_doubled(x, y, t, b):
    """The bias gets twice its gradient."""
    return dense(x, y, t, 2 * b - b.detach())


@fault(HAZARD, dense)
def matches_subtracted(x, y, t, b):
    """Subtracts the matches' logits from a sum, so a tiny loss cancels to 0."""
    logits = logits_of(x, y, t, b)
    return (F.softplus(logits).sum() - logits.diagonal().sum()) / len(x)


@fault(HAZARD, Chunked)
class StartsFromZero(Chunked):
    """Starts from t′ = 0 and b = 0, from where training points the towers apart."""

    def __init__(self):
        super().__init__(0.0, 0.0)
