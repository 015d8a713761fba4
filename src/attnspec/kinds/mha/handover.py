"""Replaces each argument of known role in an example by the audit's own, where the module takes that."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from attnspec.core.reasons import absent
from attnspec.inside.arguments import is_float, leaves
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import TABLES, Table
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.form import OTHER_LENGTH, reach, refusal, sizes_of_matrices, tables_to_try
from attnspec.kinds.mha.masks import ASKED, readings

SOURCE_ROLES = ("keys", "values", "context")
TABLE_ROLES = ("table", "cos", "sin")
MASK_ROLES = ("mask", "padding", "lengths")
ONLY_WITH_ROWS = ("causal", "weights")


def hand_over(subject: CalledModule, case: MhaCase, roles: Mapping[str, str], sources: list[str]) -> MhaCase:
    """`roles` and `sources` are what the signature says. Returns a case that the module takes."""
    spelling = subject.caller.spelling
    table, masks, named = (
        {role: name for role, name in roles.items() if role in group}
        for group in (TABLE_ROLES, MASK_ROLES, SOURCE_ROLES)
    )
    for role, name in roles.items():
        if role == "positions":
            release(subject, {role: name}, partial(takes_positions, subject, case))
        elif role not in table | masks | named and not (subject.is_pooled and role in ONLY_WITH_ROWS):
            release(subject, {role: name}, lambda: not refusal(subject, case))
    if table and not release(subject, table, partial(takes_a_table, subject, case)):
        spelling.table = None
    if not (sources and are_sequences(subject, case, sources, is_named=bool(named))):
        sources, named = [], {}

    def takes_both() -> bool:
        limits = deepcopy(subject.limits)
        if takes_sources(subject, case, sources) and all(takes_masks(subject, case, role) for role in masks):
            return True
        subject.limits = limits
        return False

    # A mask is as long as the keys, so neither may be able to change without the other.
    if not (sources and release(subject, masks | named, takes_both, [*masks.values(), *sources])):
        spelling.sources = []
        for role, name in masks.items():
            release(subject, {role: name}, partial(takes_masks, subject, case, role))
        if not (sources and release(subject, named, partial(takes_sources, subject, case, sources), sources)):
            spelling.sources, spelling.widths = [], spelling.widths[:1]
            subject.limits.refuse("context", because=absent("it takes no second sequence that can be varied"))
    kept = spelling.kept
    kept.followers = [one for one in kept.followers if one.place[0] in kept.names]
    return subject.adapt(case)


def release(
    subject: CalledModule, roles: Mapping[str, str], works: Callable[[], bool], names: list[str] | None = None
) -> bool:
    """Give these parameters their roles if it then `works`, or if the user said so."""
    kept, names = subject.caller.spelling.kept, names or list(roles.values())
    before, kept.names = kept.names, [name for name in kept.names if name not in names]
    subject.roles.update(roles)
    if works() or (roles and all(map(subject.roles.is_the_users, names))):
        return True
    kept.names = before
    for role in roles:
        del subject.roles[role]
    return False


def takes_masks(subject: CalledModule, case: MhaCase, role: str) -> bool:
    """It must do without one too, or no law would know which keys are visible."""
    if refusal(subject, case := subject.adapt(case)):
        return False
    if subject.example.get(subject.roles[role]) is None:
        return True
    if role == "lengths":
        return not refusal(subject, case.but(padding="right"))
    features = ["padding"] if role == "padding" or subject.is_pooled else ASKED
    own = (feature for feature in features if feature != "padding" or subject.caller.padding_role == role)
    return any(readings(subject, case, feature)[0] for feature in own)


def takes_positions(subject: CalledModule, case: MhaCase) -> bool:
    spelling, given = subject.caller.spelling, subject.example.get(subject.roles["positions"])
    if given is None:
        return not subject.caller.requires("positions") and spelling.shape.rank == 1
    if not isinstance(given, Tensor) or is_float(given) or given.shape[-1:] != spelling.own_grid:
        return False
    spelling.positions = {1: "L", 2: "BL"}.get(given.ndim)
    if not spelling.positions or refusal(subject, case) or refusal(subject, case.but(positions=True)):
        spelling.positions = None
    return spelling.positions is not None


def takes_a_table(subject: CalledModule, case: MhaCase) -> bool:
    spelling, roles = subject.caller.spelling, subject.roles
    given = {role: subject.example.get(roles[role]) for role in TABLE_ROLES if role in roles}
    tensors = [value for _, value in leaves(given) if isinstance(value, Tensor) and value.ndim > 1]
    if spelling.shape.rank > 1:  # whose tables have angles for each side
        return False
    if tensors:
        widths = dict.fromkeys(factor * size for size in tensors[0].shape[-2:] for factor in (1, 2))
        tables = [Table(form, width) for width in widths for form in TABLES if width % 2 == 0]
        tables = [table for table in tables if starts_alike(subject, table, given)]
    else:
        tables = list(filter(None, tables_to_try(subject, sizes_of_matrices(subject))))
        tables *= all(value is None for value in given.values())
    for table in tables:
        spelling.table = table
        if not refusal(subject, case):
            return True
    return False


def starts_alike(subject: CalledModule, table: Table, given: Mapping[str, Any]) -> bool:
    """Whether our table at position 0 is the example's. A module may take one that it reads otherwise."""
    subject.caller.spelling.table = table
    made = subject.caller.positions(Scene(x=torch.zeros(1, 1, 1)))
    ours, theirs = (list(leaves({role: tables[role] for role in given})) for tables in (made, given))
    if [place for place, _ in ours] != [place for place, _ in theirs]:
        return False
    for (_, our), (_, their) in zip(ours, theirs, strict=True):
        if not isinstance(their, Tensor) or (their.ndim, their.is_complex()) != (our.ndim, our.is_complex()):
            return False
        lead = 2 if table.form == "batched" else 1
        first = their[(slice(1),) * lead].detach().cpu()
        if first.shape != our.shape or not first.to(our.dtype).equal(our):
            return False
    return True


def are_sequences(subject: CalledModule, case: MhaCase, sources: list[str], *, is_named: bool) -> bool:
    """Whether the audit can lay them out. Of unknown name, they are keys if the tokens see nothing else."""
    layout, shape = subject.conventions["layout"], subject.caller.spelling.shape
    given = [value for name in sources if (value := subject.example.get(name)) is not None]
    is_plain = layout != "channels_first" and not shape.folded
    if not all(is_float(value) and value.ndim == 3 - (layout == "unbatched") for value in given):
        return False
    if subject.is_pooled or not (is_plain or (shape.folded and len(sources) == 1)):
        return False
    return is_named or (is_plain and not reach(subject, case, 0)[0, 1:].any())


def takes_sources(subject: CalledModule, case: MhaCase, sources: list[str]) -> bool:
    spelling, limits = subject.caller.spelling, subject.limits
    spelling.sources = sources
    width, given = spelling.widths[0], [subject.example.get(name) for name in spelling.sources]
    own = [[width, *sizes_of_matrices(subject)] if value is None else [value.shape[-1]] for value in given]
    for others in dict.fromkeys(product(*own)):
        spelling.widths = (width, *others)
        # A tensor that is kept may have the length of the example's own second sequence in it.
        is_tied = any(isinstance(value, Tensor) and value.ndim > 1 for value in subject.kept_values)
        lengths = (OTHER_LENGTH, case.length, 3) if is_tied else (OTHER_LENGTH, case.length)
        reasons = [refusal(subject, case.but(context=length)) for length in lengths]
        if any(reasons) if is_tied else all(reasons):
            continue
        if alone := refusal(subject, case):
            limits.always["context"] = OTHER_LENGTH
            limits.refuse("self", because=alone)
        if reason := reasons[0]:
            limits.refuse("other_length", because=reason)
        return True
    return False


def note_what_is_kept(subject: CalledModule) -> None:
    """The formula has no term for a value of unknown meaning, though sizes and plain switches need none."""
    spelling = subject.caller.spelling
    values = spelling.kept.values(subject.example)
    if names := ", ".join(dict.fromkeys(place[0] for place, value in values if value is not None)):
        subject.notes.append(f"{names} kept the example's values, resized where they follow the tokens")
    for place, value in values:
        if not isinstance(value, int | None):
            spelling.beyond_the_formula = f"that has no term for the example's {place[0]}"
