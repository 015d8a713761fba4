"""The manual's examples run."""

import re
import shlex
from pathlib import Path

import pytest

from support import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code):
    exec(compile(code, "<example>", "exec"), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize("code", [block for block in blocks("sh") if "attnspec " in block.values[0]])
def test_a_command_gives_the_exit_status_that_it_says(code, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command, status in re.findall(r"^(?:\./dev )?attnspec (.*?)(?:# exits (\d).*)?$", code, re.M):
        ran = run_cli(*shlex.split(command), cwd=tmp_path)
        assert ran.returncode == int(status or 0), ran.stdout + ran.stderr
