"""The evidence as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from field.evidence import ROOT, Evidence
from field.rows import Fault

INTRODUCTION = """# Field report

What attnspec finds in released libraries. This command writes the page, from [its rows](../field/rows.py):

    ./dev python -m field --open-clip-python .venv-open-clip/bin/python

`.ci/run` builds that environment and runs the command with `--check`, which leaves out the row under
`torch.compile`. Only CPU backends were run ({hardware}), so nothing here speaks for a GPU kernel.
`python -m field.gpu` writes [the page for GPUs](field-gpu.md).

## Verdicts

Each is from one audit at quick effort and seed 0, and covers only the clauses counted. The others need an
option or an input that the subject does not take, or that a compiled subject's few shapes left out."""
CONVENTIONS = """## Conventions

[Conventions](conventions.md) explains the names. Those in bold were pinned, as by the signature of a known
API, and the rest were detected. flex_attention gets its masks from [a wrapper](../field/torch_subjects.py),
so its causal corner and its window are the wrapper's. It has no backward pass on a CPU."""
FAULTS = """## Faults

Each links to a script that imports only the library, and that failed when this page was written."""
OTHERS = "These do not count towards a verdict, because the call raises or the audit does not make it:"
HAZARDS = """## Hazards

These break a SHOULD clause, and do not change a verdict."""


def page(evidence: Sequence[Evidence]) -> str:
    hardware = "{machine}, {cpu}".format(**evidence[0].report["hardware"])
    faults = [(fault, one.clauses_of(fault)) for one in evidence for fault in one.reproduced]
    parts = [
        INTRODUCTION.format(hardware=hardware),
        table(
            ["subject", "versions", "verdict", "clauses passed", "failed", "hazards"],
            map(verdict, evidence),
        ),
        CONVENTIONS,
        table(["subject", "conventions"], ([one.row.title, conventions(one)] for one in evidence)),
        FAULTS,
        bullets(line_of(fault, clauses) for fault, clauses in faults if clauses),
        OTHERS,
        bullets(line_of(fault, clauses) for fault, clauses in faults if not clauses),
        HAZARDS,
        bullets(line for one in evidence for line in hazards(one)),
    ]
    return "\n\n".join(parts) + "\n"


def verdict(one: Evidence) -> list[str]:
    counts = (str(len(one.checks(status))) for status in ("pass", "fail", "hazard"))
    return [one.row.title, one.versions, one.report["verdict"], *counts]


def conventions(one: Evidence) -> str:
    return ", ".join(
        f"{name}=**{value}**" if name in one.report["pinned_by"] else f"{name}={value}"
        for name, value in one.report["conventions"].items()
    )


def line_of(fault: Fault, clauses: list[str]) -> str:
    broken = f" Breaks {', '.join(f'`{clause}`' for clause in clauses)}." if clauses else ""
    return f"{fault.summary}{broken} [Reproducer](../{fault.script.relative_to(ROOT)})."


def hazards(one: Evidence) -> Iterable[str]:
    for check in one.unexplained("hazard"):
        found = f"{one.row.title}, `{check['clause']}`: {check['detail'].rstrip('.')}."
        yield f"{found} {check['diagnosis'] or ''}"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def bullets(lines: Iterable[str]) -> str:
    wrap = textwrap.TextWrapper(120, "- ", "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(map(wrap.fill, lines)) or "None."
