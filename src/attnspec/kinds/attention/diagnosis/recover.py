"""Reads a subject's attention matrix from its outputs, to show beside the expected one."""

from typing import Any

import torch

from attnspec.core.errors import Discard, Rejected, Violation
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.subject import Attend

LONGEST_DRAWN = 72


def attention_matrices(attend: Attend, case: AttentionCase) -> dict[str, Any]:
    """The head that is most wrong. With one-hot values, each output channel is one key's weight."""
    if case.trace or case.dropout or max(case.rows, case.keys) > LONGEST_DRAWN:
        return {}
    inputs = case.but(grad="", strides=None).inputs()
    columns = []
    try:
        for first in range(0, case.keys, case.channels):
            one_hot = torch.arange(case.keys)[:, None] == first + torch.arange(case.channels)
            columns.append(attend(inputs.but(v=one_hot.to(inputs.v).expand_as(inputs.v))).output.double())
        expected = attend.expect(inputs).weights
    except (Rejected, Discard, Violation):
        return {}
    recovered = torch.cat(columns, -1)[..., : case.keys]
    ratios = expected.ratios(recovered).amax((2, 3))
    if ratios.max() <= 1:
        return {}
    sample, head = divmod(int(ratios.argmax()), case.heads)
    matrices = {
        "expected": expected.value[sample, head].tolist(),
        "recovered": recovered[sample, head].tolist(),
    }
    return {"attention": {"sample": sample, "head": head, **matrices}}
