"""The `attnspec` command."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from attnspec import api
from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.options import DTYPES, EFFORTS, KINDS, LIKES, parse_settings, require_one_of
from attnspec.report.files import require_folder, require_writable, write_reproducers, write_whole
from attnspec.report.model import Report
from attnspec.report.text import as_string, plain, render, section, table

app = typer.Typer(
    help="Hold an implementation of attention to its specification.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except AuditError as error:
        Console(stderr=True, soft_wrap=True).print(plain(f"attnspec: {error}"))
        raise typer.Exit(2) from None


def audit_or_interrupt(target: str, **options: Any) -> Report:
    """Shows progress on a terminal, and turns Ctrl-C into a partial report."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Probing", total=None)

        def advance(done: int, total: int) -> None:
            bar.update(
                task, completed=done, total=total, description="Checking" if done < total else "Explaining"
            )

        try:
            return api.audit(target, progress=advance, **options)
        except api.Interrupted as interruption:
            return interruption.report


@app.command()
def audit(
    target: Annotated[str, Argument(help="file.py:name or package.module:name; the name may be a call.")],
    kind: Annotated[str | None, Option("--as", help=f"What it computes: {', '.join(KINDS)}.")] = None,
    like: Annotated[str | None, Option(help=f"Hold it to an API's conventions: {', '.join(LIKES)}.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Pin a convention or declare a limit.")
    ] = None,
    dtypes: Annotated[list[str] | None, Option("--dtype", help=f"Only these: {', '.join(DTYPES)}.")] = None,
    device: Annotated[str, Option(help="Where its inputs live.")] = "cpu",
    effort: Annotated[str, Option(help=f"One of {', '.join(EFFORTS)}.")] = "standard",
    seed: Annotated[int, Option(help="The same seed gives the same cases.")] = 0,
    jobs: Annotated[int | None, Option(help="Worker processes. By default one a core, up to 4.")] = None,
    timeout: Annotated[float, Option(help="Seconds that one call of the subject may take.")] = 60.0,
    require: Annotated[list[str] | None, Option(help="Fail if this feature is unsupported.")] = None,
    against: Annotated[str | None, Option(metavar="TARGET", help="The original of a ported model.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on hazards too.")] = False,
    json_file: Annotated[Path | None, Option("--json", help="Also write the report here.")] = None,
    repro: Annotated[Path | None, Option(metavar="DIR", help="Write a script for each finding.")] = None,
) -> None:
    """Audit TARGET. Exits 0 if it conforms, 1 if it violates, 2 if it could not be audited."""
    with exit_on_error():
        if json_file:
            require_writable(json_file)
        if repro:
            require_folder(repro)
        report = audit_or_interrupt(
            target,
            kind=kind,
            like=like,
            settings=parse_settings(settings or ()),
            dtypes=dtypes or (),
            device=device,
            effort=effort,
            seed=seed,
            jobs=jobs,
            timeout=timeout,
            require=require or (),
            against=against,
            strict=strict,
            reproduce=repro is not None,
        )
        if json_file:
            write_whole(json_file, report.to_json())
        scripts = write_reproducers(report, repro) if repro else {}
    if sys.stdout.isatty():
        Console().print(render(report))
    else:
        print(as_string(render(report)))
    for part in section("Reproducers", scripts):
        print(as_string(part))
    raise typer.Exit(report.exit_status)


@app.command()
def explain(clause: Annotated[str | None, Argument(help="Such as attention.causality.")] = None) -> None:
    """List the clauses, or print one."""
    if clause is None:
        print(as_string(table({c.id: f"{c.level:6}  {c.title}" for c in clauses().values()})))
        return
    with exit_on_error():
        require_one_of("clause", clause, clauses())
    found = clauses()[clause]
    print(f"{found.id} ({found.level}{', core' if found.core else ''}): {found.title}\n\n{found.text}")
