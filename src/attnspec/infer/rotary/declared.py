"""What an attention layer promises about its rotary positions. Where that is unsure, it promises less."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from attnspec.core.errors import AuditError
from attnspec.core.options import require_one_of
from attnspec.core.reasons import Reason, by_declaration, by_user
from attnspec.infer.declarations import Declaration, agreed
from attnspec.infer.rotary.fields import bases_of, hides_a_scheme, scalings_of, tables_of, with_tables
from attnspec.infer.rotary.scaling import Scaling, Sizes, UnknownScheme, is_positive
from attnspec.infer.rotary.surroundings import Holder, Surroundings
from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import has_word, names

PLAIN = Scaling()


@dataclass(frozen=True)
class Promise:
    frequencies: Tensor  # float64, one for each pair, in radians per position
    gain: float  # what multiplies cos and sin
    words: str
    reason: Reason


def promises(
    root: nn.Module, path: str, turned: int, head_width: int, positions: int, settings: Mapping[str, str]
) -> list[Promise]:
    """Each reading that the declarations leave open, the likeliest first."""
    layer = Surroundings(root, path)
    declared, _ = declared_width(layer, head_width) or (None, None)
    sizes = Sizes(turned, head_width, positions, is_rounded_up=declared == turned - 1)
    found: list[Promise] = []
    try:
        for base, scaling, reason in readings(layer, settings):
            divisor = None if "rotary_scaling" in settings else divisor_of(layer)
            for frequencies, gain in scaling.turns(base, sizes):
                words = scaling.words(base) + (f", positions over {divisor:g}" if divisor else "")
                promise = Promise(frequencies / (divisor or 1), gain, words, reason)
                if not any(is_same(promise, other) for other in found):
                    found.append(promise)
    except UnknownScheme:
        return []
    return found


def is_same(one: Promise, other: Promise) -> bool:
    return one.gain == other.gain and torch.equal(one.frequencies, other.frequencies)


def divisor_of(layer: Surroundings) -> float | None:
    divisor = layer.value("rotary_divisor", int, float)
    return divisor if is_positive(divisor) and divisor != 1 else None


def users_base(settings: Mapping[str, str]) -> float | None:
    if "rotary_base" not in settings:
        return None
    with contextlib.suppress(ValueError):
        if 1 < (base := float(settings["rotary_base"])) < math.inf:
            return base
    raise AuditError(f"rotary_base must be a number above 1, not {settings['rotary_base']!r}.")


def readings(layer: Surroundings, settings: Mapping[str, str]) -> Iterator[tuple[float, Scaling, Reason]]:
    chosen, (depth, bases) = users_base(settings), nearest_bases(layer)
    if "rotary_scaling" in settings:
        require_one_of("rotary_scaling", settings["rotary_scaling"], ("none",))
    scalings = [PLAIN] if "rotary_scaling" in settings else scalings_for(layer, depth)
    if chosen is not None:
        yield from ((chosen, scaling, by_user(f"rotary_base={chosen:.10g}")) for scaling in scalings)
        return
    for base in bases:
        # A table's scheme goes with the table's own base, and a base for local layers is seldom scaled.
        own = [one for one in scalings if one.said and base.path.startswith(f"{one.said.path}.")]
        for scaling in own or [*scalings, *([PLAIN] if is_local_base(base) else [])]:
            said = [scaling.said] if own else [base, scaling.said]
            text = " and ".join(one.reason.text for one in said if one)
            yield base.value, scaling, by_declaration(text) if scaling.type != "default" else base.reason


def is_local_base(base: Declaration) -> bool:
    return has_word(base.path.rpartition(".")[2], "local_word")


def nearest_bases(layer: Surroundings) -> tuple[int, list[Declaration]]:
    """With the index of the ring that declares them."""
    if listed := layer.entries("layer_bases"):
        return len(layer.rings), [one for one in listed if is_positive(one.value) and one.value > 1]
    for depth, ring in enumerate(layer.rings):
        if bases := [base for holder in with_tables(ring, layer) for base in bases_of(holder)]:
            if any(map(is_local_base, bases)) and layer.is_local is not None:
                bases = [base for base in bases if is_local_base(base) == layer.is_local] or bases
            return depth, bases
    return len(layer.rings), []


def scalings_for(layer: Surroundings, depth_of_base: int) -> list[Scaling]:
    for depth, ring in enumerate(layer.rings):
        if found := [scaling for holder in ring for scaling in scalings_of(holder, layer)]:
            chosen = layer.value("scaled_layers", list, tuple)
            if chosen is not None and layer.index is not None:
                return found if layer.index in chosen else [PLAIN]
            # One scheme for a whole model may be meant for its global layers alone.
            is_local = layer.mixes_layers and layer.is_local is not False and not has_own_table(layer)
            may_be_plain = depth > depth_of_base or is_local or chosen is not None
            return [*found, PLAIN] if may_be_plain else found
    if any(map(hides_a_scheme, layer.holders)):
        raise UnknownScheme
    return [PLAIN]


def has_own_table(layer: Surroundings) -> bool:
    endings = tuple(f"[{name!r}]" for name in layer.types)
    return any(table.path.endswith(endings) for holder in layer.holders for table in tables_of(holder, layer))


def promise_to_turn(root: nn.Module, path: str) -> Reason | None:
    """Why this very layer must turn q and k, if it must."""
    layer = Surroundings(root, path)
    if is_exempt(layer):
        return None
    parts = [holder for holder in layer.holders if holder.is_rotary]
    if not parts and any(default is None for default in position_arguments(layer.rings[0][0])):
        return None  # its caller may leave the positions out
    for depth, ring in enumerate(layer.rings):
        if depth and not any(position_arguments(inner[0]) for inner in layer.rings[:depth]):
            continue  # nothing that this ancestor holds can reach the layer
        if part := next((holder for holder in ring if holder.is_rotary), None):
            return by_declaration(f"its part {part.path}, a {part.name}")
        if bases := [base for holder in with_tables(ring, layer) for base in bases_of(holder)]:
            return bases[0].reason
    return None


def position_arguments(holder: Holder) -> list[object]:
    """The default of each argument of its `forward` that may bring a rotary table."""
    parameters = parameters_of(cast(nn.Module, holder.thing).forward)
    return [default for name, default in parameters.items() if brings_a_table(name)]


def brings_a_table(name: str) -> bool:
    return name in names("rotary_table", "cos", "sin") or has_word(name, "rotary_word")


def is_exempt(layer: Surroundings) -> bool:
    for ring in layer.rings:
        if has_word(f"{ring[0].path.rpartition('.')[2]} {ring[0].name}", "unturned_word"):
            return True
    for holder in layer.holders:
        if any(one.value is None or one.value is False or is_zero(one.value) for one in switches_of(holder)):
            return True
        if any(one.value is True for one in holder.under("unturned_switch")):
            return True
        for one in holder.under("position_type"):
            if isinstance(one.value, str | None) and not has_word(one.value or "", "rotary_word"):
                return True
        for one in holder.under("rotary_parameters"):
            if isinstance(one.value, Mapping) and any(one.value.get(name, 0) is None for name in layer.types):
                return True
    if any(not one.value for one in [*layer.entries("turned_layers"), *layer.entries("layer_bases")]):
        return True
    for holder in with_tables(layer.holders, layer):
        if any(is_zero(one.value) for one in holder.under("rotary_count", "rotary_fraction")):
            return True
        if (base := holder.fields.get("rope_theta", 1)) is None or is_zero(base):
            return True
        if chooses_layers(holder) and not layer.entries("turned_layers"):
            return True
    if any(has_word(name, "other_attention_word") for name in layer.types):
        return True
    # Many models that mix local and global layers leave the global ones unturned, and say so nowhere.
    return layer.mixes_layers and not layer.is_local and not has_own_table(layer)


def chooses_layers(holder: Holder) -> bool:
    """Whether it has a setting such as `nope_layer_interval`, whose rule is not known here."""
    read = names("turned_layers", "layer_bases", "scaled_layers")
    return any(
        has_word(name, "rotary_word", "unturned_word") or "no_rope" in name
        for name, value in holder.fields.items()
        if isinstance(value, int | list | tuple | set) and value
        if name not in read and has_word(name, "choice_word")
    )


def switches_of(holder: Holder) -> list[Declaration]:
    return holder.under("rotary_switch", "other_rotary_switch", "rotary_part")


def is_zero(value: object) -> bool:
    return type(value) in (int, float) and value == 0


def promised_width(root: nn.Module, path: str, head_width: int) -> tuple[int, Reason] | None:
    """How many channels of each head turn."""
    found = declared_width(Surroundings(root, path), head_width)
    return found if found and 0 < found[0] <= head_width and found[0] % 2 == 0 else None


def declared_width(layer: Surroundings, head_width: int) -> tuple[int, Reason] | None:
    if any(holder.is_rotary and has_word(holder.name, "grid_word") for holder in layer.holders):
        return None
    for ring in layer.rings:
        # Beside `rope_parameters`, transformers reads the fraction and not the count.
        counting = [holder for holder in ring if not holder.fields.get("rope_parameters")]
        counts = positive_numbers(counting, "rotary_count")
        if said := counts or positive_numbers(with_tables(ring, layer), "rotary_fraction"):
            first = agreed(said)
            return (int(first.value * (1 if counts else head_width)), first.reason) if first else None
    return None


def positive_numbers(holders: list[Holder], concept: str) -> list[Declaration]:
    return [one for holder in holders for one in holder.under(concept) if is_positive(one.value)]


def promised_pairing(root: nn.Module, path: str) -> tuple[str, Reason] | None:
    """How the pairs lie in the q and k that are multiplied: as "halves" or as "neighbours"."""
    for ring in Surroundings(root, path).rings:
        if said := [one for holder in ring for one in pairings_of(holder)]:
            return said[0] if len({pairing for pairing, _ in said}) == 1 else None
    return None


def pairings_of(holder: Holder) -> Iterator[tuple[str, Reason]]:
    bare = ["bare_neighbours_switch"] if holder.is_rotary else []
    for one in holder.under("neighbours_switch", *bare):
        if isinstance(one.value, bool):
            yield "neighbours" if one.value else "halves", one.reason
    for one in holder.under("halves_switch"):
        if isinstance(one.value, bool):
            yield "halves" if one.value else "neighbours", one.reason
    for one in holder.under("regrouping_switch"):
        if one.value is False:  # when it is on, neighbours go in, and may come out as halves
            yield "halves", one.reason
