"""The `attnspec` command."""

import argparse
import contextlib
import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.progress import Progress
from typer import Argument, Option
from typer.core import TyperGroup

from attnspec import api
from attnspec.config import Entry, find_config, located
from attnspec.core.clauses import clauses
from attnspec.core.errors import AuditError
from attnspec.core.kind import kinds
from attnspec.core.options import DTYPES, EFFORTS, LIKES, options_from, parse_settings, require_one_of
from attnspec.loading.targets import parse
from attnspec.report.files import Outputs
from attnspec.report.model import EXIT_STATUS, Report
from attnspec.report.terminal import complain, exit_on_error, show
from attnspec.report.text import as_string, plain, render, section, table
from attnspec.report.toml import to_toml
from attnspec.run.pool import pinned_contract
from attnspec.run.signals import ending_like_ctrl_c
from attnspec.vectors.cli import app as vectors


class Commands(TyperGroup):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with ending_like_ctrl_c():
            return super().main(*args, **kwargs)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Earlier results go before anything can stop the run, even a mistyped option."""
        if "--help" not in args:
            with exit_on_error():
                outputs_among(args).withdraw()
        return super().parse_args(ctx, args)


def outputs_among(arguments: list[str]) -> Outputs:
    """Typer gives no option's value unless the whole line is right."""
    lenient = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--json", "--html", "--repro"):
        lenient.add_argument(option, nargs="?", type=Path)
    return Outputs(**vars(lenient.parse_known_args(arguments)[0]))


app = typer.Typer(
    cls=Commands,
    help="Hold an implementation of attention to its specification.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.add_typer(vectors, name="vectors")


@app.callback()
def tolerate_any_locale() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports have ± and √ in them
        sys.stdout.reconfigure(errors="backslashreplace")


def audit_or_interrupt(target: str, **options: Any) -> Report:
    """Shows progress on a terminal, and turns Ctrl-C into a partial report."""
    bar = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task = bar.add_task("Probing", total=None)

    def advance(done: int, total: int) -> None:
        bar.update(
            task, completed=done, total=total, description="Checking" if done < total else "Explaining"
        )

    bar.start()
    try:
        return api.audit(target, progress=advance, **options)
    except api.Interrupted as interruption:
        return interruption.report
    finally:
        with contextlib.suppress(OSError):  # after a hangup the terminal is gone, but the files are wanted
            bar.stop()


def audit_one(entry: Entry, outputs: Outputs) -> Report:
    with contextlib.chdir(entry.root):
        report = audit_or_interrupt(entry.subject, reproduce=outputs.repro is not None, **entry.options)
    scripts = outputs.write(report)
    show(Group(render(report), *section("Reproducers", scripts)))
    return report


def audit_each(work: list[tuple[Entry, Outputs]]) -> int:
    """A target that cannot be audited does not stop the others. Ctrl-C does."""
    verdicts = {entry.name: "not audited" for entry, _ in work}
    for entry, outputs in work:
        try:
            report = audit_one(entry, outputs)
        except AuditError as error:
            complain(AuditError(f"{entry.name}: {error}"))
            continue
        print()
        verdicts[entry.name] = report.verdict
        if report.partial:
            break
    show(Group(plain("Targets"), table(verdicts)))
    statuses = {EXIT_STATUS.get(verdict, 2) for verdict in verdicts.values()}
    return 1 if 1 in statuses else max(statuses)


KindOption = Annotated[str | None, Option("--as", help=f"What it computes: {', '.join(kinds())}.")]
LikeOption = Annotated[str | None, Option(help=f"Hold it to an API's conventions: {', '.join(LIKES)}.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Pin a convention or a role, or declare a limit."),
]
DtypeOption = Annotated[list[str] | None, Option("--dtype", help=f"Only these: {', '.join(DTYPES)}.")]
DeviceOption = Annotated[str | None, Option(help="Where its inputs live.", show_default="cpu")]
ExampleOption = Annotated[
    str | None,
    Option(metavar="TARGET", help="Arguments of a real call: a tuple, a dict, or a function that makes one."),
]
TimeoutOption = Annotated[float | None, Option(help="Seconds that one call may take.", show_default="60")]


def entries_for(target: str | None, **options: Any) -> list[Entry]:
    """The options that were given override those in pyproject.toml."""
    options["settings"] = parse_settings(options["settings"] or ())
    given = {name: value for name, value in options.items() if value not in (None, [])}
    here = Path.cwd()
    from_afar = given | {"example": located(given["example"], here)} if "example" in given else given
    return [
        entry.but(given if entry.root == here else from_afar) for entry in find_config(here).entries(target)
    ]


@app.command()
def audit(
    target: Annotated[
        str | None,
        Argument(
            help="file.py:name, lesson.ipynb:name or package.module:name; the name may be a call. "
            "By default, every target in pyproject.toml."
        ),
    ] = None,
    kind: KindOption = None,
    like: LikeOption = None,
    example: ExampleOption = None,
    settings: SetOption = None,
    dtypes: DtypeOption = None,
    device: DeviceOption = None,
    effort: Annotated[str | None, Option(help=f"{', '.join(EFFORTS)}.", show_default="standard")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same cases.", show_default="0")] = None,
    jobs: Annotated[int | None, Option(help="Worker processes. By default one a core, up to 4.")] = None,
    timeout: TimeoutOption = None,
    require: Annotated[
        list[str] | None, Option(help="Fail unless this feature, parameter or clause is judged.")
    ] = None,
    against: Annotated[str | None, Option(metavar="TARGET", help="The original of a ported model.")] = None,
    strict: Annotated[bool | None, Option("--strict/--no-strict", help="Fail on hazards too.")] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as JSON.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write the report as a web page.")] = None,
    repro: Annotated[Path | None, Option(metavar="DIR", help="Write a script for each finding.")] = None,
) -> None:
    """Audit TARGET. Exits 0 if it conforms, 1 if it violates, 2 if it could not be audited."""
    with exit_on_error():
        entries = entries_for(
            target,
            kind=kind,
            like=like,
            example=example,
            settings=settings,
            dtypes=dtypes,
            device=device,
            effort=effort,
            seed=seed,
            jobs=jobs,
            timeout=timeout,
            require=require,
            against=against,
            strict=strict,
        )
        outputs = Outputs(json, html, repro)
        if len(entries) == 1:
            raise typer.Exit(audit_one(entries[0], outputs.prepared()).exit_status)
        raise typer.Exit(audit_each([(entry, outputs.named(entry.name).prepared()) for entry in entries]))


@app.command()
def contract(
    target: Annotated[str, Argument(help="As for `audit`.")],
    kind: KindOption = None,
    like: LikeOption = None,
    example: ExampleOption = None,
    settings: SetOption = None,
    dtypes: DtypeOption = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = None,
) -> None:
    """Print what probing finds about TARGET, as TOML for pyproject.toml."""
    with exit_on_error():
        for entry in entries_for(
            target,
            kind=kind,
            like=like,
            example=example,
            settings=settings,
            dtypes=dtypes,
            device=device,
            timeout=timeout,
        ):
            with contextlib.chdir(entry.root):
                parse(entry.subject)
                found_kind, lines = pinned_contract(entry.subject, options_from(**entry.options))
            keys = ("like", "example", "dtypes", "device")
            kept = {key: entry.options[key] for key in keys if key in entry.options}
            print(to_toml({"target": entry.subject, "kind": found_kind, **kept}, lines))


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
