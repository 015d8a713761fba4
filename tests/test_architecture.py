"""Imports run one way, as `docs/architecture.md` says."""

import re

from gallery import ROOT

LAYERS = [
    "core",
    "report",
    "loading",
    "infer",
    "inside",
    "search",
    "diagnose",
    "frameworks",
    "repro",
    "kinds",
    "run",
    "vectors",
]


def test_a_folder_imports_only_from_those_before_it():
    source = ROOT / "src" / "attnspec"
    assert {path.parent.name for path in source.glob("*/__init__.py")} == set(LAYERS)
    for height, layer in enumerate(LAYERS):
        for file in (source / layer).rglob("*.py"):
            imported = set(re.findall(r"from attnspec\.(\w+)", file.read_text()))
            assert imported <= set(LAYERS[: height + 1]), file
