"""Multi-head attention modules, which hold their own projections, and whole blocks around them."""

from attnspec.mha.cases import MhaCase, Scene, mha_cases
from attnspec.mha.probe import bind, resembles
from attnspec.mha.subject import MultiHead

__all__ = ["MhaCase", "MultiHead", "Scene", "bind", "mha_cases", "resembles"]
