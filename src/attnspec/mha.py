"""What a law of the kind `mha` is written with."""

from attnspec.kinds.mha.cases import MhaCase, Scene, mha_cases
from attnspec.kinds.mha.subject import MultiHead

__all__ = [
    "MhaCase",
    "MultiHead",
    "Scene",
    "mha_cases",
]
