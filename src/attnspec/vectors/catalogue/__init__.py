"""The fixed cases, each aimed at one fault. An id is a promise: add cases, but never change or rename one."""

from attnspec.vectors.catalogue.attention import (
    combinations,
    formula,
    hiding,
    numerics,
    scoring,
    sizes,
    whole_tiles,
)
from attnspec.vectors.catalogue.recipe import Recipe
from attnspec.vectors.catalogue.siglip import losses

__all__ = ["Recipe", "recipes"]


def recipes() -> list[Recipe]:
    chapters = (formula, scoring, hiding, combinations, sizes, whole_tiles, numerics, losses)
    return [recipe for chapter in chapters for group in chapter() for recipe in group]
