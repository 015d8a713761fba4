"""Judges a port's results against the bounds that were exported with the cases."""

import math
import platform
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

import safetensors.torch

from attnspec.core.compare import Bounded, assert_within
from attnspec.core.defaults import our_defaults
from attnspec.core.errors import AuditError, Violation
from attnspec.core.trial import shown
from attnspec.report.model import Check, Report, by_clause
from attnspec.vectors.manifest import README, Entry, Manifest, reading
from attnspec.vectors.results import file_names, read_results

MOST_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class VectorReport(Report):
    seed: int = 0
    effort: str = "vectors"
    strict: bool = False
    versions: dict[str, str] = field(
        default_factory=lambda: {
            "python": platform.python_version(),
            "attnspec": metadata.version("attnspec"),
        }
    )

    @property
    def undecided(self) -> list[Check]:
        """Every case in the folder was asked for, so any missing result keeps a port from conforming."""
        return [check for check in self.checks if check.rejected]


@our_defaults()
def check(manifest: Manifest, results: Path, *, strict: bool = False) -> Report:
    try:
        present = {path.name for path in results.iterdir()}
    except OSError as error:
        raise AuditError(f"Cannot read the folder of results, {results}: {error.strerror}.") from None
    known = {name for case in manifest.cases for name in file_names(case)}
    strays = sorted(name for name in present - known if name.endswith((".npy", ".safetensors")))
    if not present & known:
        example = " or ".join(file_names(manifest.cases[0])[:2])
        raise AuditError(
            f"{results} holds no result. {manifest.folder / README} says how to name one: {example}."
        )
    judged = {case["id"]: judge(manifest, case, results) for case in manifest.cases}
    notes = [f"These files belong to no case, and were not read: {some(strays)}."] if strays else []
    if missing := [name for name, one in judged.items() if one.rejected]:
        notes.append(
            f"Results are missing for {len(missing):,} of {len(judged):,} cases. "
            "To leave out what the port lacks, export with --kind, --dtype, --only or --without."
        )
    return VectorReport(
        target=str(results),
        kind=" and ".join(dict.fromkeys(case["kind"] for case in manifest.cases)),
        strict=strict,
        checks=[summarised(leader, judged) for leader in by_clause(list(judged.values()))],
        notes=notes,
    )


def judge(manifest: Manifest, case: Entry, results: Path) -> Check:
    """A case that lacks a result counts as refused, but those that it has can still fail it."""
    found, path = read_results(results, case), manifest.file_of(case)
    with reading(path):
        tensors = safetensors.torch.load(path.read_bytes())
        expected = {name: Bounded(tensors[f"expected.{name}"], tensors[f"bound.{name}"]) for name in found}
        inputs = {name: tensors[name] for name in case["inputs"]}
        if any(list(x.value.shape) != case["results"][name]["shape"] for name, x in expected.items()):
            raise ValueError("its shapes are not those in the manifest")
    lacking = len(found) < len(case["results"])
    outcome = Check(clause=case["clause"], status="pass", cases=int(not lacking), rejected=int(lacking))
    try:
        ratios = [assert_within(found[name], expected[name], name) for name in found]
    except Violation as violation:
        example = {
            **violation.evidence,
            "case": {"id": case["id"]},
            "calls": [{name: shown(x) for name, x in inputs.items()} | case["options"]],
            "work": sum(math.prod(x.shape) for x in inputs.values()),
        }
        status = "fail" if case["level"] == "MUST" else "hazard"
        detail = f"{violation}\nThe case's note: {case['note']}"
        return replace(outcome, status=status, cases=1, detail=detail, counterexample=example)
    if lacking:
        return replace(outcome, status="inconclusive")
    return replace(outcome, worst_ratio={case["dtype"]: max(ratios)})


def summarised(leader: Check, judged: dict[str, Check]) -> Check:
    """A clause's check, which shows its smallest failure, with the ids of all that went wrong."""
    own = {name: one for name, one in judged.items() if one.clause == leader.clause}
    wrong = [name for name, one in own.items() if one.counterexample]
    missing = [name for name, one in own.items() if one.rejected]
    lines = [leader.detail] if leader.detail else []
    for what, names in {"wrong": wrong, "missing": missing}.items():
        lines += [f"{len(names)} of {len(own)} {what}: {some(names)}"] if names else []
    example = leader.counterexample and leader.counterexample | {"failing_ids": wrong}
    return replace(leader, detail="\n".join(lines), counterexample=example)


def some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + (", …" if len(names) > MOST_NAMED else "")
