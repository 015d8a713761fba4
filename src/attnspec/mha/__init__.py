"""Multi-head self-attention modules, which hold their own projections."""

from attnspec.mha.cases import MhaCase, mha_cases
from attnspec.mha.oracle import Weights
from attnspec.mha.probe import bind, resembles
from attnspec.mha.subject import MultiHead

__all__ = ["MhaCase", "MultiHead", "Weights", "bind", "mha_cases", "resembles"]
