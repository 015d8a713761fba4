"""How every command prints its report and its errors."""

import contextlib
import sys
from collections.abc import Iterator

import typer
from rich.console import Console, RenderableType

from attnspec.core.errors import AuditError
from attnspec.report.text import as_string, plain


def complain(error: AuditError) -> None:
    Console(stderr=True, soft_wrap=True).print(plain(f"attnspec: {error}"))


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    try:
        yield
    except AuditError as error:
        complain(error)
        raise typer.Exit(2) from None


def show(renderable: RenderableType) -> None:
    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        print(as_string(renderable), flush=True)
