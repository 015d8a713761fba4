"""Tells a loss which rank it is, if it asks through parameters or attributes."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from torch import nn

from attnspec.infer.declarations import fields_of
from attnspec.infer.roles import roles_by_name
from attnspec.infer.signatures import parameters_of
from attnspec.kinds.siglip.signature import SEAT_NAMES

Told = Mapping[str, str]  # the roles that the user gave, by parameter


def seats_among(held: Iterable[str], told: Told, path: str = "") -> dict[str, str]:
    """The role of each of these names that is a rank or a world size."""
    given = {name: told.get(f"{path}.{name}".lstrip(".")) for name in held}
    named = roles_by_name([name for name, role in given.items() if role is None], SEAT_NAMES)
    seats = {name: role for role, name in named.items()}
    return seats | {name: role for name, role in given.items() if role in SEAT_NAMES}


def attribute_seats(holder: object, told: Told, path: str) -> dict[str, str]:
    seats = seats_among([name for name, value in fields_of(holder).items() if type(value) is int], told, path)
    # Alone in a part of the loss, `rank` may be that of a matrix.
    return seats if not path or "world_size" in seats.values() else {}


def parts_of(function: Any) -> Iterable[tuple[str, Any]]:
    return function.named_modules() if isinstance(function, nn.Module) else [("", function)]


def seats_of(function: Any, told: Told) -> dict[str, str]:
    """The arguments first, then the attributes by their paths."""
    seats = seats_among(parameters_of(function), told)
    for path, part in parts_of(function):
        seats |= {
            f"{path}.{name}".lstrip("."): role for name, role in attribute_seats(part, told, path).items()
        }
    return seats


def seated(function: Any, rank: int, size: int, told: Told) -> Any:
    """`function` as rank `rank` of `size`. A module must be our own copy, since it is changed in place."""

    def values(seats: dict[str, str]) -> dict[str, int]:
        return {name: rank if role == "rank" else size for name, role in seats.items()}

    arguments = values(seats_among(parameters_of(function), told)) if callable(function) else {}
    if isinstance(function, nn.Module):
        for path, module in function.named_modules():
            vars(module).update(values(attribute_seats(module, told, path)))
        if arguments:
            function.forward = partial(function.forward, **arguments)
        return function
    if held := values(attribute_seats(function, told, "")):
        function = copy.copy(function)
        vars(function).update(held)
    return partial(function, **arguments) if arguments else function
