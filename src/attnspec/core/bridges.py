"""The bridges to other frameworks that are installed. Nothing here imports one."""

from functools import cache
from importlib import metadata


@cache
def bridges() -> dict[str, str]:
    """The module of each framework's bridge, by the name under which that framework is imported."""
    points = metadata.entry_points(group="attnspec.frameworks")
    return dict(sorted((point.name, point.module) for point in points))
