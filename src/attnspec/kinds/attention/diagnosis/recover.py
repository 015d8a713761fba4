"""Reads a subject's attention matrix from its outputs, to show beside the expected one."""

from typing import Any

import torch
from torch import Tensor

from attnspec.infer.attempt import attempt
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.subject import Attend

LONGEST_DRAWN = 72


def recovered_weights(attend: Attend, inputs: Inputs) -> Tensor:
    """With one-hot values, each output channel is one key's weight."""
    keys, channels = inputs.v.shape[2:]
    columns = []
    for first in range(0, keys, channels):
        one_hot = torch.arange(keys)[:, None] == first + torch.arange(channels)
        columns.append(attend(inputs.but(v=one_hot.to(inputs.v).expand_as(inputs.v))).output.double())
    return torch.cat(columns, -1)[..., :keys]


def attention_matrices(attend: Attend, case: AttentionCase) -> dict[str, Any]:
    """The head that is most wrong."""
    if case.trace or case.dropout or max(case.rows, case.keys) > LONGEST_DRAWN:
        return {}
    inputs = case.but(grad="", strides=None).inputs()
    if (
        found := attempt(lambda: (recovered_weights(attend, inputs), attend.expect(inputs).weights)).value
    ) is None:
        return {}
    recovered, expected = found
    ratios = expected.ratios(recovered).amax((2, 3))
    if ratios.max() <= 1:
        return {}
    sample, head = divmod(int(ratios.argmax()), case.heads)
    matrices = {
        "expected": expected.value[sample, head].tolist(),
        "recovered": recovered[sample, head].tolist(),
    }
    return {"attention": {"sample": sample, "head": head, **matrices}}
