"""Attention functions: q, k and v in, weighted values out."""

from attnspec.kinds.attention.cases import AttentionCase, attention_cases
from attnspec.kinds.attention.inputs import Inputs
from attnspec.kinds.attention.probing import bind
from attnspec.kinds.attention.signature import resembles
from attnspec.kinds.attention.subject import Attend

__all__ = ["Attend", "AttentionCase", "Inputs", "attention_cases", "bind", "resembles"]
