"""Tells a loss which rank it is, if it asks through parameters or attributes."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn

from attnspec.infer.roles import roles_by_name
from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import names
from attnspec.kinds.siglip.signature import Slot

VOCABULARY = {"rank": names("rank"), "size": names("world_size")}


def takes_a_seat(slots: Iterable[Slot]) -> bool:
    """Whether one of these would put a scalar of the loss where the rank or the world size belongs."""
    return bool(roles_by_name({slot.name.rpartition(".")[2]: None for slot in slots}, VOCABULARY))


def seated(function: Any, rank: int, size: int) -> Any:
    """`function` as rank `rank` of `size`. A module must be our own copy, since it is changed in place."""
    seat = {"rank": rank, "size": size}

    def values(held: Any) -> dict[str, int]:
        return {name: seat[role] for role, name in roles_by_name(held, VOCABULARY).items()}

    def attributes(holder: Any) -> dict[str, int]:
        held = {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) is int}
        # Alone, `rank` may be that of a matrix.
        return values(held) if holder is function or "size" in roles_by_name(held, VOCABULARY) else {}

    arguments = values(parameters_of(function)) if callable(function) else {}
    if isinstance(function, nn.Module):
        for module in function.modules():
            vars(module).update(attributes(module))
        if arguments:
            function.forward = partial(function.forward, **arguments)
        return function
    if held := attributes(function):
        function = copy.copy(function)
        vars(function).update(held)
    return partial(function, **arguments) if arguments else function
