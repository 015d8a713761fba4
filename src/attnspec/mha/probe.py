"""Binds a multi-head module: finds from its outputs which weights are which, and how it attends."""

from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.attention.signature import OPTIONS
from attnspec.core.compare import Bounded
from attnspec.core.errors import AuditError, Misshapen, Rejected, Undecided
from attnspec.core.options import Options
from attnspec.core.signatures import REQUIRED, parameters_of
from attnspec.core.trial import trial
from attnspec.mha.cases import MhaCase
from attnspec.mha.oracle import Weights
from attnspec.mha.subject import Block, MultiHead


def resembles(thing: Any) -> bool:
    if not isinstance(thing, nn.Module) or not any(p.ndim == 2 for p in thing.parameters()):
        return False
    return sum(default is REQUIRED for default in parameters_of(thing).values()) == 1


def bind(thing: Any, options: Options) -> MultiHead:
    subject = MultiHead(thing, options)
    anchor = MhaCase(dtype=subject.dtypes[0])
    counts = head_counts(subject)
    subject.learn_lengths(anchor)
    try:
        with trial(anchor):
            place_weights(subject, anchor)
            find_causality(subject, anchor)
            subject.heads = best_head_count(subject, subject.adapt(anchor.but(length=8)), counts)
    except (Undecided, Rejected, Misshapen) as reason:
        subject.blocks, subject.unplaced = (), str(reason)
        return subject
    places = (
        f"{role} at {name}[{start}:]" for role, (name, start) in zip("qkvo", subject.blocks, strict=True)
    )
    subject.notes.append(f"{subject.heads} heads; {', '.join(places)}")
    if any(parameter.ndim < 2 for parameter in subject.module.parameters()):
        subject.notes.append("biases were held at zero, so they were not checked")
    return subject


def head_counts(subject: MultiHead) -> list[int]:
    """The count that the user or the module declares, or else every one that divides the width."""
    possible = [heads for heads in range(1, subject.width + 1) if subject.width % heads == 0]
    if declared := subject.declared_size("heads"):
        if declared not in possible:
            raise AuditError(
                f"heads={declared} does not divide the width {subject.width}. Set one that does."
            )
        return [declared]
    attributes = (getattr(subject.module, name, None) for name in OPTIONS["heads"].split())
    return [heads for heads in attributes if isinstance(heads, int) and heads in possible][:1] or possible


def square_blocks(subject: MultiHead) -> list[Block]:
    width = subject.width
    matrices = {name: p for name, p in subject.module.named_parameters() if p.ndim > 1}
    blocks = [Block(name, start) for name, p in matrices.items() for start in range(0, len(p), width)]
    if (
        width < 2
        or len(blocks) != 4
        or any(p.shape[1:] != (width,) or len(p) % width for p in matrices.values())
    ):
        raise Undecided("it would take four square matrices, separate or stacked, of width 2 or more")
    return blocks


def averaging(subject: MultiHead, case: MhaCase) -> tuple[Tensor, Weights, Bounded]:
    """Equal keys and equal channels, so that neither the scale nor the layout of heads can matter."""
    x = torch.zeros(1, case.length, subject.width, dtype=case.torch_dtype)
    x[..., 0], x[..., 1] = 1, torch.arange(1, case.length + 1) / case.length
    q, k, v, o = torch.zeros(4, subject.width, subject.width, dtype=case.torch_dtype)
    q[1], k[0], v[1], o[1, 0] = 1, 1, 2, 3
    # Equal scores round alike, so the mean is owed to the tighter bound of q = 0.
    return x, Weights(q, k, v, o), subject.expect(case, x, Weights(0 * q, k, v, o))


def place_weights(subject: MultiHead, case: MhaCase) -> None:
    """Only the right order gives the last token, which sees every key, the mean of the values."""
    x, weights, means = averaging(subject, case)
    mean = means.map(lambda output: output[:, -1])
    fitting = []
    for order in permutations(square_blocks(subject)):
        subject.blocks = order
        if mean.admits(subject(case, x, weights)[:, -1]):
            fitting.append(order)
    if len(fitting) != 1:
        raise Undecided(
            f"{len(fitting)} orders of its matrices act as q, k, v and output; "
            "it would take plain attention, with no positions, norms or residual"
        )
    subject.blocks = fitting[0]


def find_causality(subject: MultiHead, case: MhaCase) -> None:
    """A module with a flag is held to it. One without is causal if its first token sees only itself."""
    if "causality" not in subject.conventions and not subject.causal_flag:
        x, weights, means = averaging(subject, case.but(causal=True))
        alone = means.map(lambda output: output[:, 0])
        subject.conventions["causality"] = (
            "always" if alone.admits(subject(case, x, weights)[:, 0]) else "never"
        )
    if subject.conventions["causality"] == "always":
        subject.limits.always["causal"] = True
        subject.limits.refuse("non_causal", because="it is always causal")
    if subject.conventions["causality"] == "never":
        subject.limits.refuse("causal", because="it has no causal flag")


def best_head_count(subject: MultiHead, case: MhaCase, counts: list[int]) -> int:
    x, weights = subject.inputs(case)
    output = subject(case, x, weights)

    def misfit(heads: int) -> float:
        subject.heads = heads
        return float(subject.expect(case, x, weights).value.dist(output.double()))

    return min(counts, key=misfit)
