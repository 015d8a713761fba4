"""One small subject of each kind that is a module, for tests to give a habit or a slip."""

import torch
from torch import nn
from torch.nn import functional as F

from attnspec.core.options import Options
from attnspec.loading.discovery import discover
from attnspec.report.model import merged
from attnspec.run.bind import bind
from attnspec.run.check import check
from attnspec.run.inline import like_a_worker


class Attention(nn.Module):
    """`slip` leaves the scale out."""

    def __init__(self, slip=False):
        super().__init__()
        self.slip = slip

    def weigh(self, scores):
        return scores.softmax(-1)

    def mix(self, q, k, v):
        return self.weigh(q @ k.mT * (1 if self.slip else q.size(-1) ** -0.5)) @ v

    def step(self, function, *tensors):
        return function(*tensors)

    def forward(self, q, k, v):
        return self.step(self.mix, q, k, v)


class Heads(Attention):
    def __init__(self, slip=False):
        super().__init__(slip)
        self.num_heads, self.qkv, self.out = 2, self.linear(16, 48), self.linear(16, 16)

    def linear(self, inputs, outputs):
        return nn.Linear(inputs, outputs)

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return self.out(self.mix(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.step(self.attend, x)


class Decoder(Heads):
    """`slip` lets a token see the next. It declares neither its 20 positions nor its ignored label."""

    def __init__(self, slip=False):
        super().__init__()
        self.ahead = int(slip)
        self.tokens, self.places, self.head = nn.Embedding(11, 16), nn.Embedding(20, 16), self.linear(16, 11)

    def weigh(self, scores):
        seen = torch.ones_like(scores, dtype=torch.bool).tril(self.ahead)
        return super().weigh(scores.masked_fill(~seen, -torch.inf))

    def embed(self, idx):
        return self.tokens(idx) + self.places(torch.arange(idx.size(1), device=idx.device))

    def forward(self, idx, targets=None):
        x = self.embed(idx)
        logits = self.head(x + self.step(self.attend, x))
        return logits, None if targets is None else F.cross_entropy(logits.mT, targets, ignore_index=-1)


class Siglip(nn.Module):
    """`slip` averages over all pairs."""

    def __init__(self, slip=False):
        super().__init__()
        self.slip = slip
        self.logit_scale, self.logit_bias = nn.Parameter(torch.tensor(2.3)), nn.Parameter(torch.tensor(-10.0))

    def weigh(self, scores):
        return F.logsigmoid(scores)

    def loss(self, x, y):
        logits = x @ y.T * self.logit_scale.exp() + self.logit_bias
        signs = 2 * torch.eye(len(x), dtype=x.dtype, device=x.device) - 1
        return -self.weigh(signs * logits).sum() / len(x) ** (2 if self.slip else 1)

    def step(self, function, *tensors):
        return function(*tensors)

    def forward(self, image, text):
        return self.step(self.loss, image, text)


# For each: the clause that its slip breaks, then some that need a backward pass or a copy.
CLAUSES = {
    Attention: ("attention.output", "attention.gradients"),
    Heads: ("mha.output", "mha.gradients", "mha.paths"),
    Decoder: ("decoder.causality", "decoder.loss"),
    Siglip: ("siglip.loss", "siglip.tower_gradients", "siglip.bias_gradient"),
}


def judged(module, clauses, **options):
    """The bound subject and a result for each clause, at the cost of one probing."""
    options = Options(**{"effort": "quick", "dtypes": ("float32",)} | options)
    with like_a_worker(options.device):
        subject = bind(module, options)
        laws = discover()
        return subject, [merged([check(law, subject) for law in laws if law.clause == c]) for c in clauses]


def assert_told_apart(build, clauses, **options):
    """The right module passes every clause with no case refused, and its slip fails the first."""
    subject, checks = judged(build(slip=False), clauses, **options)
    assert [(c.status, c.rejected) for c in checks] == [("pass", 0)] * len(clauses), checks
    assert judged(build(slip=True), clauses[:1], **options)[1][0].status == "fail"
    return subject
