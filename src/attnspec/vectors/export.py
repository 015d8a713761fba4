"""Writes the vectors into a folder, whole or not at all."""

import contextlib
import hashlib
import json
import os
import tempfile
from importlib import metadata
from pathlib import Path

import safetensors.torch
from torch import Tensor

from attnspec.core.clauses import clauses
from attnspec.core.defaults import our_defaults
from attnspec.core.errors import AuditError
from attnspec.report.ownership import text_of
from attnspec.vectors.build import Vector, build
from attnspec.vectors.catalogue import Recipe, recipes
from attnspec.vectors.manifest import (
    CASES,
    FORMAT_VERSION,
    MANIFEST,
    README,
    SCHEMA,
    Entry,
    read_manifest,
    shipped,
)
from attnspec.vectors.selection import FEATURES, Selection

TITLE = "attnspec test vectors"


@our_defaults()
def export(folder: Path, selection: Selection) -> tuple[int, int]:
    """Returns the numbers of cases and of bytes."""
    folder = Path(os.path.realpath(folder))  # new/../old does not seem to exist until new is made
    try:
        require_replaceable(folder)
        cases = [
            stored(recipe, vector)
            for recipe in recipes()
            if recipe.case.kind in selection.kinds and recipe.case.dtype in selection.dtypes
            if selection.has((vector := build(recipe)).features)
        ]
        if not cases:
            raise AuditError("No case has only these kinds, dtypes and features. Allow more of them.")
        files = files_of(cases)
        install(files, folder)
    except OSError as error:
        raise AuditError(f"Cannot write into {folder}: {error.strerror}.") from None
    return len(cases), sum(map(len, files.values()))


def stored(recipe: Recipe, vector: Vector) -> tuple[Entry, bytes]:
    tensors = dict(vector.inputs)
    for name, result in vector.results.items():
        tensors |= {f"expected.{name}": result.value, f"bound.{name}": result.bound.expand_as(result.value)}
    content = safetensors.torch.save({name: x.contiguous().clone() for name, x in tensors.items()})
    entry = {
        "id": recipe.id,
        "kind": recipe.case.kind,
        "dtype": recipe.case.dtype,
        "clause": recipe.clause,
        "level": clauses()[recipe.clause].level,
        "note": recipe.note,
        "features": sorted(vector.features),
        "options": vector.options,
        "inputs": {name: described(x) for name, x in vector.inputs.items()},
        "results": {name: {"shape": list(x.value.shape)} for name, x in vector.results.items()},
        "file": f"{CASES}/{recipe.id}.safetensors",
        "bytes": len(content),
        "sha256": hashlib.sha256(content).hexdigest(),
    }
    return entry, content


def described(tensor: Tensor) -> dict[str, object]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def files_of(cases: list[tuple[Entry, bytes]]) -> dict[str, bytes]:
    head = {
        "$schema": SCHEMA,
        "format_version": FORMAT_VERSION,
        "generator": f"attnspec {metadata.version('attnspec')}",
    }
    lines = ",\n".join(json.dumps(entry, allow_nan=False) for entry, _ in cases)  # one a case, for grep
    features = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in FEATURES.items())
    texts = {
        SCHEMA: shipped(SCHEMA),
        README: shipped(README) + features,
        MANIFEST: f'{json.dumps(head).removesuffix("}")}, "cases": [\n{lines}\n]}}\n',
    }
    return {entry["file"]: data for entry, data in cases} | {name: x.encode() for name, x in texts.items()}


def require_replaceable(folder: Path) -> None:
    """Only an earlier export may be replaced. Other files beside it, such as results, are left alone."""
    if folder.exists() and not folder.is_dir():
        raise AuditError(f"Cannot write into {folder}: it is not a folder.")
    paths = [folder / name for name in (MANIFEST, SCHEMA, README, CASES)]
    in_the_way = [path for path in paths if path.exists() or path.is_symlink()]
    if (folder / MANIFEST).exists():
        try:
            own = {*paths, *(folder / case["file"] for case in read_manifest(folder).cases)}
        except AuditError as error:
            raise AuditError(f"{error} So it is not replaced. Name a new folder.") from None
        titled = (folder / SCHEMA, folder / README)  # which the manifest does not list
        there = [*in_the_way, *(folder / CASES).rglob("*")]
        in_the_way = [path for path in there if path not in own or path.is_symlink()]
        in_the_way += [path for path in there if path in titled and TITLE not in text_of(path)]
    if in_the_way:
        raise AuditError(f"{in_the_way[0]} is not part of an earlier export. Move it, or name a new folder.")


def install(files: dict[str, bytes], folder: Path) -> None:
    """Everything is written before anything is replaced, and the manifest arrives last."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft") as name:
            draft = Path(name)
            (draft / CASES).mkdir()
            for path, content in files.items():
                (draft / path).write_bytes(content)
            if (folder / CASES).exists():
                (folder / CASES).rename(draft / "replaced")
            for path in (CASES, SCHEMA, README, MANIFEST):
                (draft / path).replace(folder / path)
    except BaseException:
        with contextlib.suppress(OSError):  # another export may have moved in beside this one
            for new in created:
                new.rmdir()
        raise
