"""A notebook as one Python source, line for line, in which IPython's own syntax is made harmless."""

import ast
import json
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

RUNS_ITS_CELL = ("time", "capture", "prun")  # cell magics whose body is Python that runs once
TIMED = re.compile(r"(\s*(?:[\w, ]+=\s*)?)%time\s+(.*)")
ENVIRONMENT = re.compile(r"(\s*)%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*?)\s*")
ASSIGNED = re.compile(r"(\s*[\w.,\s]+=\s*)([!%].*)")
COMMAND = re.compile(r"(\s*)([!%?].*|[\w.*]+\?\??\s*|(?:pip|conda|cd|ls|cat|mkdir) .*)")
DEFINED = re.compile(r"^(?:(?:def|class)\s+(\w+)|([^\W\d]\w*)\s*=)", re.MULTILINE)


@dataclass
class Notebook:
    lines: list[str] = field(default_factory=list)
    places: list[tuple[int, int]] = field(default_factory=list)  # of each line: its cell, and its line there
    left_out: list[int] = field(default_factory=list)  # lines that were no Python
    broken: dict[int, SyntaxError] = field(default_factory=dict)  # by the line that stands for the cell

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        notebook = cls()
        try:
            cells = json.loads(path.read_bytes())["cells"]
            code = {
                n: "".join(cell["source"]) for n, cell in enumerate(cells, 1) if cell["cell_type"] == "code"
            }
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path.name} is not a notebook of format 4 ({error!r})") from None
        for number, text in code.items():
            notebook.add(number, re.split(r"\r\n?|\n", textwrap.dedent(text.removeprefix("\ufeff"))))
        return notebook

    def add(self, cell: int, lines: list[str]) -> None:
        start = len(self.lines)
        self.places += [(cell, line) for line in range(1, len(lines) + 1)]
        first = next((index for index, line in enumerate(lines) if line.strip()), 0)
        if magic := re.match(r"%%(\w+)", lines[first]):
            lines[first] = ""
            if magic[1] not in RUNS_ITS_CELL:
                self.left_out += range(start + 1, start + len(lines) + 1)
                lines = [""] * len(lines)
        # Only a line that Python rejects is a magic: one may look so inside a string or brackets.
        while error := syntax_error(lines):
            at = min(error.lineno or 1, len(lines)) - 1
            if (plain := as_python(lines[at])) is None:
                # The cell still claims its names, so that an older definition is not audited in their place.
                names = [name or other for name, other in DEFINED.findall("\n".join(lines))]
                lines = [""] * len(lines)
                lines[at] = " = ".join([*names, "broken_cell()"])
                self.broken[start + at + 1] = error
                break
            if plain.strip() == "pass":
                self.left_out.append(start + at + 1)
            continues, lines[at] = lines[at].endswith("\\"), plain
            while continues and (at := at + 1) < len(lines):
                continues, lines[at] = lines[at].endswith("\\"), ""
        self.lines += lines


def syntax_error(lines: list[str]) -> SyntaxError | None:
    try:
        ast.parse("\n".join(lines))
    except SyntaxError as error:
        return error
    return None


def as_python(line: str) -> str | None:
    if match := TIMED.fullmatch(line):
        return match[1] + match[2]
    if match := ENVIRONMENT.fullmatch(line):
        return f"{match[1]}import os; os.environ[{match[2]!r}] = {match[3]!r}"
    if match := ASSIGNED.fullmatch(line):
        return f"{match[1]}get_ipython({match[2]!r})"  # fails, and names this line, if the value is needed
    return f"{match[1]}pass" if (match := COMMAND.fullmatch(line)) else None
