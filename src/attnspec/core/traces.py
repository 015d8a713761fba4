"""Reads the exact traces that sympy wrote into `golden/traces/`."""

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Trace:
    kind: str
    options: dict[str, Any]
    inputs: dict[str, Tensor]  # float64, like the steps
    steps: dict[str, Tensor]
    note: str


@cache
def traces(kind: str) -> dict[str, Trace]:
    files = sorted(resources.files("attnspec.golden").joinpath("traces").iterdir(), key=lambda f: f.name)
    documents = [json.loads(file.read_text(encoding="utf-8")) for file in files]
    return {
        document["id"]: Trace(
            kind,
            document["options"],
            decimals(document["inputs"]),
            decimals(document["steps"]),
            document["note"],
        )
        for document in documents
        if document["kind"] == kind
    }


def decimals(entries: dict[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor(entry["decimal"], dtype=torch.float64) for name, entry in entries.items()}
