"""Writes a contract as TOML. Text from the subject stays inside a string or a comment."""

import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
WIDTH = 100


@dataclass(frozen=True)
class Line:
    key: str  # empty for a comment alone
    value: object
    comment: str
    comments: list[str] = field(default_factory=list)  # one for each item of a list


def literal(value: object) -> str:
    """JSON's strings, numbers and lists are TOML's too, but for one control character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def assignment(line: Line) -> str:
    if not line.key:
        return comment(line.comment)
    key = ".".join(part if BARE_KEY.fullmatch(part) else literal(part) for part in line.key.split(".", 1))
    if not isinstance(line.value, list) or (len(literal(line.value)) < WIDTH / 2 and not line.comments):
        return f"{key} = {literal(line.value)}  {comment(line.comment)}"
    items = [f"{literal(item)}," for item in line.value]
    rows = [f"{item}  {comment(why)}" for item, why in zip(items, line.comments, strict=False)]
    rows = rows or textwrap.wrap(" ".join(items), WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join([f"{key} = [  {comment(line.comment)}", *(f"    {row}" for row in rows), "]"])


def to_toml(keys: Mapping[str, object], settings: Iterable[Line]) -> str:
    head = ["[[tool.attnspec.targets]]", *(f"{key} = {literal(value)}" for key, value in keys.items())]
    return "\n".join([*head, "", "[tool.attnspec.targets.settings]", *map(assignment, settings), ""])
