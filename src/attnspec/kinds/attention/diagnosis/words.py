"""The words in which a boundary is told, for the fields of an attention case."""

from typing import Any

from attnspec.kinds.attention import options

# The size of a group is told as a number, and what is returned by its own name.
OPTIONS = {row.field: row.words for row in options.OPTIONS.values() if row.field not in ("group", "returns")}
OPTIONS["axes"] = "fewer axes"
NOUNS = {
    "batch": "samples",
    "kv_heads": "key heads",
    "group": "query heads per key head",
    "width": "head width",
}
MOST_LISTED = 4


def describe(name: str, failing: list[Any], every: bool) -> str | None:
    """None where the field does not cause the fault, and only lets it be seen."""
    if name == "strides":  # which tensor it is matters more than that it fails along with the others
        failing = [value for value in failing if not value.startswith("all ")] or failing
    listed = ", ".join(map(str, failing[:MOST_LISTED])) + (", …" if len(failing) > MOST_LISTED else "")
    if every:
        return OPTIONS.get(name)
    if name == "long_keys":
        return None
    if name == "scores":  # a scale or a bias makes scores extreme too, so no recipe is the only trigger
        return None
    if name == "values":
        return f"{listed} values" if set(failing) <= {"large", "tiny"} else None
    if name == "returns":
        return f"{listed} asked for"
    if name not in OPTIONS:
        return f"{name.replace('_', ' ')} {listed}"
    return None if name == "grad" else f"{OPTIONS[name]} ({listed})"
