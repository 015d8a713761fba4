"""What a law of the kind `attention` is written with."""

from attnspec.kinds.attention.cases import AttentionCase, attention_cases
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.subject import Attend

__all__ = [
    "Attend",
    "AttentionCase",
    "Inputs",
    "attention_cases",
]
