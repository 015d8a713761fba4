"""Multi-head attention modules, which hold their own projections, and whole blocks around them."""

from attnspec.kinds.mha.cases import MhaCase, Scene, mha_cases
from attnspec.kinds.mha.probing import bind, resembles
from attnspec.kinds.mha.subject import MultiHead

__all__ = ["MhaCase", "MultiHead", "Scene", "bind", "mha_cases", "resembles"]
