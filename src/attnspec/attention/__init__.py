"""Attention functions: q, k and v in, weighted values out."""

from attnspec.attention.cases import AttentionCase, attention_cases
from attnspec.attention.inputs import Inputs
from attnspec.attention.probing import bind
from attnspec.attention.signature import resembles
from attnspec.attention.subject import Attend

__all__ = ["Attend", "AttentionCase", "Inputs", "attention_cases", "bind", "resembles"]
