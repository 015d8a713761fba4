"""Where a loss keeps its temperature and its bias: among its arguments, or among a module's own scalars."""

import re
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.infer.roles import roles_by_name
from attnspec.infer.signatures import REQUIRED, parameters_of, signature_of
from attnspec.infer.vocabulary import names
from attnspec.kinds.siglip.towers import has_towers

VOCABULARY = {"temperature": names("temperature", "log_temperature"), "bias": names("logit_bias")}
TOWER = re.compile(r"(z_?)?(img|image|txt|text|vision)", re.IGNORECASE)
CHUNK = re.compile(r"(chunk|block|tile)(_?size)?|((num|n)_)?chunks", re.IGNORECASE)
QUERY = re.compile(r"(x?q|quer(y|ies))(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Slot:
    """A place that takes one scalar."""

    name: str  # of an argument, or a dotted path inside the module
    owned: bool
    number: bool  # it holds a Python number, not a tensor
    learnable: bool

    def holder(self, module: nn.Module) -> tuple[nn.Module, str]:
        path, _, attribute = self.name.rpartition(".")
        return module.get_submodule(path), attribute


def resembles(thing: Any) -> bool:
    """Two towers, then nothing but scalars. Attention has a third tensor, and layers have matrices."""
    if has_towers(thing):
        return True
    parameters = parameters_of(thing)
    towers, rest = list(parameters)[:2], after_towers(thing)
    layered = isinstance(thing, nn.Module) and any(weight.numel() > 1 for weight in thing.parameters())
    if len(towers) < 2 or layered or QUERY.match(towers[0]):
        return False
    named = roles_by_name(rest, VOCABULARY).values()
    if all(TOWER.match(name) for name in towers):
        return True
    if any(default is REQUIRED and name not in named for name, default in rest.items()):
        return False
    return parameters[towers[1]] is REQUIRED and len(named) + len(owned_slots(thing)) >= 2


def after_towers(function: Any) -> dict[str, Any]:
    """The arguments that might be the temperature or the bias, with their defaults."""
    rest = list(parameters_of(function).items())[2:]
    return {name: default for name, default in rest if not CHUNK.fullmatch(name)}


def chunk_slot(function: Any) -> Slot | None:
    """The argument, or else the attribute, that says how the batch is cut."""
    own = vars(function) if isinstance(function, nn.Module) else {}
    for owned, values in enumerate((parameters_of(function), own)):
        for name, value in values.items():
            if CHUNK.fullmatch(name) and (type(value) is int or value is None or value is REQUIRED):
                return Slot(name, bool(owned), number=True, learnable=False)
    return None


def owned_slots(thing: Any) -> list[Slot]:
    """Parameters first, then buffers, then plain attributes."""
    if not isinstance(thing, nn.Module):
        return []
    attributes = [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in thing.named_modules()
        for name, value in vars(module).items()
        if not CHUNK.fullmatch(name)
    ]
    return [
        Slot(name, True, not isinstance(value, Tensor), getattr(value, "requires_grad", False))
        for name, value in (*thing.named_parameters(), *thing.named_buffers(), *attributes)
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
    ]


def argument_slot(function: Any, name: str) -> Slot:
    parameter = signature_of(function).parameters[name]
    annotation = str(parameter.annotation)
    number = "Tensor" not in annotation and ("float" in annotation or type(parameter.default) in (int, float))
    return Slot(name, owned=False, number=number, learnable=not number)


def placements(function: Any) -> list[dict[str, Slot]]:
    """Every way to hand over the two scalars that the signature leaves open."""
    rest = after_towers(function)
    named = {role: argument_slot(function, name) for role, name in roles_by_name(rest, VOCABULARY).items()}
    unnamed = [name for name in rest if name not in {slot.name for slot in named.values()}]
    free = [*owned_slots(function), *(argument_slot(function, name) for name in unnamed)]
    required = {name for name in unnamed if rest[name] is REQUIRED}
    open_roles = [role for role in VOCABULARY if role not in named]
    found = [
        named | dict(zip(open_roles, slots, strict=True))
        for slots in permutations(free, len(open_roles))
        if required <= {slot.name for slot in slots}
    ]
    if not found:
        raise AuditError(
            "Cannot find the loss's temperature and bias. Audit a function (x, y, temperature, bias), "
            "or a module that owns both scalars and is called as (x, y)."
        )
    return found
