"""Where a loss takes its scalars and its options: among its arguments, or among a module's own attributes."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor, nn

from attnspec.core.subject import Subject
from attnspec.infer.declarations import fields_of, name_of
from attnspec.infer.roles import assign_named_roles, assign_users_roles, roles_by_name
from attnspec.infer.signatures import REQUIRED, parameters_of, signature_of
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.siglip.cases import SCALARS

SCALAR_NAMES = {"temperature": names("temperature", "log_temperature"), "bias": names("logit_bias")}
OPTION_NAMES = {"chunk_size": names("chunk_size"), "normalise": names("normalise")}
SEAT_NAMES = {"rank": names("rank"), "world_size": names("world_size")}
VOCABULARY = SCALAR_NAMES | OPTION_NAMES | SEAT_NAMES
NEVER_A_SCALAR = names("chunk_size", "rank", "world_size", "eps")
OF_EVERY_MODULE = set(vars(nn.Module()))


@dataclass(frozen=True)
class Slot:
    """A place that takes one value."""

    name: str  # of an argument, or a dotted path inside the module
    owned: bool
    number: bool  # it holds a Python value, not a tensor
    learnable: bool

    @property
    def word(self) -> str:
        """Its name as a vocabulary lists it."""
        return self.name.rpartition(".")[2].lower()

    def holder(self, module: nn.Module) -> tuple[nn.Module, str]:
        path, _, attribute = self.name.rpartition(".")
        return module.get_submodule(path), attribute

    def value_in(self, function: Any) -> Any:
        """What the module holds, or the argument's default."""
        return getattr(*self.holder(function)) if self.owned else parameters_of(function)[self.name]


Placement = dict[str, Slot]  # for the temperature and for the bias


def resembles(thing: Any) -> bool:
    """Two towers, then nothing but scalars. Attention has a third tensor, and layers have matrices."""
    parameters = parameters_of(thing)
    towers, rest = list(parameters)[:2], after_towers(thing)
    layered = isinstance(thing, nn.Module) and any(weight.numel() > 1 for weight in thing.parameters())
    if len(towers) < 2 or layered:
        return False
    if all(set(words_of(name)) & set(names("tower_word")) for name in towers):
        return True
    named = roles_by_name(rest, VOCABULARY)
    if any(default is REQUIRED and name not in named.values() for name, default in rest.items()):
        return False
    if parameters[towers[1]] is REQUIRED and set(words_of(name_of(thing))) & set(names("loss_word")):
        return True
    if parameters[towers[1]] is not REQUIRED or set(words_of(towers[0])) & set(names("q")):
        return False
    scalars = [slot for slot in slots_of(thing) if may_be_a_scalar(slot, thing)]
    # Attention has a `scale` too, so that name does not tell alone.
    telling = set(SCALAR_NAMES["temperature"]) - set(names("scale"))
    likely = [slot for slot in scalars if slot.owned or slot.name in named.values()]
    return len(likely) >= 2 or any(slot.word in telling for slot in scalars)


def after_towers(function: Any) -> dict[str, Any]:
    """The other arguments, with their defaults."""
    return dict(list(parameters_of(function).items())[2:])


def argument_slot(function: Any, name: str) -> Slot:
    parameter = signature_of(function).parameters[name]
    annotation = str(parameter.annotation)
    number = "Tensor" not in annotation and ("float" in annotation or type(parameter.default) in (int, float))
    return Slot(name, owned=False, number=number, learnable=not number)


def owned_slots(thing: Any) -> list[Slot]:
    """Parameters first, then buffers, then plain attributes."""
    if not isinstance(thing, nn.Module):
        return []
    attributes = [
        (f"{path}.{name}".lstrip("."), value)
        for path, module in thing.named_modules()
        for name, value in fields_of(module).items()
        if name not in OF_EVERY_MODULE
    ]
    return [
        Slot(name, True, not isinstance(value, Tensor), getattr(value, "requires_grad", False))
        for name, value in (*thing.named_parameters(), *thing.named_buffers(), *attributes)
        if type(value) in (int, float, bool, type(None)) or (isinstance(value, Tensor) and value.numel() == 1)
    ]


def slots_of(function: Any) -> list[Slot]:
    """An argument hides an attribute of the same name."""
    rest = after_towers(function)
    owned = [slot for slot in owned_slots(function) if slot.name not in rest]
    return [*(argument_slot(function, name) for name in rest), *owned]


def may_be_a_scalar(slot: Slot, function: Any) -> bool:
    value = slot.value_in(function)
    is_open = not slot.owned and (value is None or value is REQUIRED)
    fits = is_open or type(value) in (int, float) or isinstance(value, Tensor)
    return fits and slot.word not in NEVER_A_SCALAR


def read_roles(loss: Subject, function: Any, seats: Collection[str]) -> dict[str, Slot]:
    """Settle the roles that the user or a name gives, and return the slot of each."""
    slots = {slot.name: slot for slot in slots_of(function)}
    assign_users_roles(loss, [*slots, *seats], VOCABULARY)
    assign_named_roles(loss, after_towers(function), SCALAR_NAMES)
    option_types = {"chunk_size": (int, type(None), type(REQUIRED)), "normalise": (bool,)}
    for role, types in option_types.items():
        fitting = [name for name, slot in slots.items() if type(slot.value_in(function)) in types]
        assign_named_roles(loss, fitting, {role: OPTION_NAMES[role]})
    return {
        role: slots[name] for role, name in loss.roles.items() if role not in SEAT_NAMES and name in slots
    }


def placements(loss: Subject, function: Any, known: dict[str, Slot]) -> list[Placement]:
    """Every way to hand over the two scalars that the `known` roles leave open."""
    free = [
        slot
        for slot in slots_of(function)
        if may_be_a_scalar(slot, function) and slot.name not in loss.roles.because
    ]

    def candidates(role: str) -> list[Slot]:
        """A plain attribute may only record a starting value, but what is trained is what its name says."""
        named = [slot for slot in free if slot.word in SCALAR_NAMES[role]]
        trained = [slot for slot in named if slot.learnable]
        return [known[role]] if role in known else trained or list(dict.fromkeys([*named, *free]))

    required = {slot for slot in free if slot.value_in(function) is REQUIRED}
    return [
        {"temperature": temperature, "bias": bias}
        for temperature, bias in product(*map(candidates, SCALARS))
        if temperature != bias and required <= {temperature, bias}
    ]


def least_placement(function: Any, known: dict[str, Slot]) -> Placement:
    """Enough to call a loss that may lack a scalar: the known ones, and whatever else it requires."""
    placement = {role: known[role] for role in SCALARS if role in known}
    required = [
        slot
        for slot in slots_of(function)
        if slot.value_in(function) is REQUIRED and slot not in known.values()
    ]
    return placement | dict(zip((role for role in SCALARS if role not in known), required, strict=False))
