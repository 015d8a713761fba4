"""The `attnspec vectors` commands. They import torch only once their arguments are known to be good."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from attnspec.core.options import DTYPES, names
from attnspec.report.files import Outputs
from attnspec.report.terminal import exit_on_error, show
from attnspec.report.text import render
from attnspec.vectors.selection import FEATURES, KINDS, Selection

app = typer.Typer(help="Test an implementation in any language, through files.", no_args_is_help=True)
Names = list[str] | None


@app.command(epilog=f"Features: {', '.join(FEATURES)}.")
def export(
    folder: Annotated[Path, Argument(metavar="DIR", help="An earlier export there is replaced.")],
    kinds: Annotated[Names, Option("--kind", help=f"Only these: {', '.join(KINDS)}.")] = None,
    dtypes: Annotated[Names, Option("--dtype", help=f"Only these: {', '.join(DTYPES)}.")] = None,
    only: Annotated[Names, Option(metavar="FEATURES", help="The port has only these features.")] = None,
    without: Annotated[Names, Option(metavar="FEATURES", help="The port lacks these features.")] = None,
) -> None:
    """Write the cases, with their expected values and bounds, into DIR."""
    with exit_on_error():
        given = {"kinds": kinds, "dtypes": dtypes, "only": only, "without": without}
        selection = Selection(**{option: names(value) for option, value in given.items() if value})
        from attnspec.vectors.export import export

        cases, size = export(folder, selection)
    print(f"Wrote {cases:,} cases, {size / 1e6:.1f} MB. {folder / 'README.md'} says how to run them.")


@app.command()
def check(
    folder: Annotated[Path, Argument(metavar="DIR", help="The exported vectors.")],
    results: Annotated[Path, Argument(metavar="RESULTS", help="A folder of .safetensors or .npy files.")],
    strict: Annotated[bool, Option("--strict", help="Fail on hazards too.")] = False,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as JSON.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as a web page.")] = None,
) -> None:
    """Judge RESULTS. Exits 0 if they conform, 1 if they violate, 2 if any is missing or unreadable."""
    from attnspec.vectors.manifest import read_manifest

    with exit_on_error():
        outputs, manifest = Outputs(json, html, None).prepared(), read_manifest(folder)
        from attnspec.vectors.check import check

        report = check(manifest, results, strict=strict)
        outputs.write(report)
    show(render(report))
    raise typer.Exit(report.exit_status)
