"""Which fields of a holder declare a base or a scheme."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from attnspec.infer.declarations import Declaration
from attnspec.infer.rotary.scaling import Scaling, UnknownScheme, is_positive
from attnspec.infer.rotary.surroundings import Holder, Surroundings, attributes_of
from attnspec.infer.vocabulary import has_word, names

# A rotary part's `original_max_seq_len` is left out: in transformers it is the longest context.
MODEL_FIELDS = ("original_max_position_embeddings", *names("longest_context", "model_type"))
SCHEME_FIELDS = names(
    "rotary_type",
    "rotary_factor",
    "rotary_gain",
    "rotary_fraction",
    "rotary_divisor",
    "original_context",
    "longest_context",
    "yarn_fast",
    "yarn_slow",
    "yarn_mscale",
    "yarn_turned_mscale",
    "llama3_fast",
    "llama3_slow",
    "other_scheme_field",
)


def tables_of(holder: Holder, layer: Surroundings) -> Iterator[Holder]:
    """Its `rope_parameters` or the like. Where that has an entry for each type of layer, this layer's."""
    for one in holder.under("rotary_parameters"):
        fields = attributes_of(one.value) if not isinstance(one.value, str | float | int) else {}
        entries = {name: entry for name, entry in fields.items() if isinstance(entry, Mapping)}
        if not entries and fields and one.value is not None:
            yield Holder(one.path, one.value, fields, is_rotary=True)
        for name, entry in entries.items():
            if name in layer.types or layer.types.isdisjoint(fields):
                yield Holder(f"{one.path}[{name!r}]", entry, attributes_of(entry), is_rotary=True)


def with_tables(ring: list[Holder], layer: Surroundings) -> list[Holder]:
    return [one for holder in ring for one in (*tables_of(holder, layer), holder)]


def speaks_of_turning(holder: Holder) -> bool:
    buffers = dict(holder.thing.named_buffers(recurse=False)) if isinstance(holder.thing, nn.Module) else {}
    labels = (holder.name, *holder.fields, *buffers)
    return holder.is_rotary or any(has_word(label, "rotary_word") or label == "inv_freq" for label in labels)


def bases_of(holder: Holder) -> list[Declaration]:
    found = []
    for name, value in holder.fields.items():
        if is_positive(value) and value > 1 and has_word(name, "base_word") and not is_stretch(name):
            is_bare = name in names("bare_base") and speaks_of_turning(holder)
            if is_bare or has_word(name, "rotary_word"):
                found.append(holder.declaration(name))
    return found


def is_stretch(name: str) -> bool:
    return has_word(name, "scheme_word", "stretch_word")


def scalings_of(holder: Holder, layer: Surroundings) -> list[Scaling]:
    model = {name: value for one in reversed(layer.holders) for name, value in one.fields.items()}
    model = {name: value for name, value in model.items() if name in MODEL_FIELDS}
    tables = list(tables_of(holder, layer))
    require_known_fields(holder)
    found = [scaling_in_table(table, model) for table in tables]
    return found or list(scaling_in_attributes(holder, model))


def scaling_in_table(table: Holder, model: Mapping[str, Any]) -> Scaling:
    bases = {one.path for one in bases_of(table)}
    for name, value in table.fields.items():
        if name not in SCHEME_FIELDS and table.declaration(name).path not in bases and value is not None:
            raise UnknownScheme
    stated = [one.value for one in table.under("rotary_type") if isinstance(one.value, str)]
    scheme = stated[0].lower() if stated else implied_type(table.fields)
    if scheme is None and has_factor(table.fields):
        scheme = "linear" if table.path.endswith("rope_adjustments") else "unknown"
    return Scaling(scheme or "default", table.fields, Declaration(table.path, brief(table.fields)), model)


def scaling_in_attributes(holder: Holder, model: Mapping[str, Any]) -> Iterator[Scaling]:
    if not speaks_of_turning(holder):
        return
    fields = {
        name: value
        for name, value in holder.fields.items()
        if name in SCHEME_FIELDS and (holder.is_rotary or name not in names("bare_scheme_field"))
    }
    stated = [fields[name].lower() for name in names("rotary_type") if isinstance(fields.get(name), str)]
    if holder.is_rotary and holder.under("config") and stated:
        return  # a copy of the type in its config, which is read there
    if holder.fields.get("use_scaled_rope") is True:
        yield Scaling("use_scaled_rope", fields, holder.declaration("use_scaled_rope"), model)
    elif holder.fields.get("use_scaled_rope") is not False and (has_factor(fields) or stated):
        named = [word for word in ("dynamic", "linear", "yarn") if word in holder.name.lower()]
        scheme = next(filter(None, [*stated, implied_type(fields), *named]), "unknown")
        name = next(name for name in names("rotary_factor", "rotary_type") if fields.get(name) is not None)
        yield Scaling(scheme, fields, holder.declaration(name), model)


def implied_type(fields: Mapping[str, Any]) -> str | None:
    signs = {"llama3": names("llama3_slow"), "yarn": names("yarn_fast"), "longrope": ("long_factor",)}
    given = {name for name, value in fields.items() if value is not None}
    return next((scheme for scheme, known in signs.items() if given.intersection(known)), None)


def has_factor(fields: Mapping[str, Any]) -> bool:
    return any(is_positive(fields.get(name)) and fields[name] != 1 for name in names("rotary_factor"))


def require_known_fields(holder: Holder) -> None:
    """A setting that is not understood may change the frequencies, so then none are promised."""
    if holder.is_rotary and has_word(holder.name, "grid_word"):
        raise UnknownScheme
    if holder.fields.get("freqs_for", "lang") != "lang":
        raise UnknownScheme
    if holder.is_rotary and isinstance(holder.thing, nn.Module):
        learned = (weight.requires_grad for weight in holder.thing.parameters())
        if any(learned):
            raise UnknownScheme
    if any(is_unknown_setting(holder, name) for name in holder.fields if name not in SCHEME_FIELDS):
        raise UnknownScheme


def is_unknown_setting(holder: Holder, name: str) -> bool:
    value = holder.fields[name]
    if isinstance(value, Mapping):
        is_read = name in names("rotary_parameters") or holder.is_rotary or name.startswith("_")
        return bool(value) and not is_read and has_word(name, "rotary_word")
    is_set = value is True or (is_positive(value) and value != 1) or isinstance(value, str)
    if not is_set or value == "default" or name in names("layer_type"):
        return False
    if name.endswith("attention_scaling") and holder.under("config"):
        return False  # what transformers works out from the config
    return is_stretch(name) and (holder.is_rotary or has_word(name, "rotary_word", "scheme_word"))


def hides_a_scheme(holder: Holder) -> bool:
    """A part such as `ScaledRoPE` that keeps no factor has its numbers in its code."""
    is_named = holder.is_rotary and has_word(holder.name, "scheme_word", "stretched_part_word")
    return is_named and not holder.under("rotary_factor")


def brief(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without the lists, which run to a number for each pair."""
    return {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
