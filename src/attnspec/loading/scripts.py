"""Modules whose top-level statements run when a name that needs them is asked for."""

import __future__

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from attnspec.core.installed import is_installed
from attnspec.loading.notebooks import Notebook
from attnspec.loading.slices import Slicer, lines_of

MOST_PLACES = 8  # in a note
NAMED: set[Path] = set()  # the files of targets, and the __init__.py above them
USED: dict[Path, "Script"] = {}  # since the latest target began to load


class Script(SourceFileLoader):
    """The loader of one such module."""

    def __init__(self, name: str, file: Path) -> None:
        super().__init__(name, str(file))
        self.file = file
        self.notebook = Notebook.read(file) if file.suffix == ".ipynb" else None
        self.text = "\n".join(self.notebook.lines) if self.notebook else decode_source(file.read_bytes())
        tree = ast.parse(self.text, self.path)
        self.slicer = Slicer(tree, file)
        futures = (n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__")
        postponed = any(one.name == "annotations" for node in futures for one in node.names)
        self.flags = __future__.annotations.compiler_flag * postponed
        self.ran: dict[int, dict[str, Any]] = {}  # each statement that ran, with what it bound
        self.failed: dict[int, BaseException] = {}  # of those that nothing needed
        self.settled: set[str] = set()  # names that have their last value
        self.end = len(self.slicer.statements)  # or the running statement, for a circular import to stop at

    @property
    def does_work(self) -> bool:
        """Whether importing the file would do what only a script does."""
        kept = (self.slicer.reader.of_statement(s.node) for s in self.slicer.statements)
        return bool(self.slicer.work) or any(effects.works for effects in kept)

    def exec_module(self, module: ModuleType) -> None:
        if self.notebook:  # inspect, and so Triton and TorchScript, read the source from here
            lines = [f"{line}\n" for line in self.notebook.lines]
            linecache.cache[self.path] = len(self.text), None, lines, self.path
        self.namespace = vars(module)
        module.__class__ = OnDemand
        self.provide(["__getattr__"] if "__getattr__" in self.slicer.names else [])

    def provide(self, names: Collection[str]) -> None:
        """Run what `names` need, in the file's order. A statement that has run only binds its names again."""
        USED[self.file] = self
        end, namespace = self.end, self.namespace
        needed, settled = self.slicer.needed(names, end)
        held = {name: namespace[name] for name in self.settled if name in namespace}
        is_outermost = end == len(self.slicer.statements)
        if not self.ran or needed - self.ran.keys():
            try:
                with self.as_if_run():
                    for index in range(end):
                        self.end = index
                        self.visit(index, is_needed=index in needed)
            finally:
                self.end = end
                namespace.update(held)
        if is_outermost:
            self.settled |= settled

    def visit(self, index: int, *, is_needed: bool) -> None:
        if index in self.ran:
            self.namespace.update(self.ran[index])
        elif is_needed:
            self.run(index)
        elif self.slicer.statements[index].harmless and index not in self.failed:
            try:
                if self.slicer.can_run(index, self.ran):
                    self.run(index)
            except (Exception, SystemExit) as error:
                self.failed[index] = error

    def run(self, index: int) -> None:
        statement = self.slicer.statements[index]
        line = statement.node.lineno
        if self.notebook and (error := self.notebook.broken.get(line)):
            raise SyntaxError(f"{error.msg} ({self.path}, {self.place(line)})")
        if statement.trains_or_saves:
            raise ImportError(
                f"the target needs {self.place(line)} of {self.file.name}, which trains or saves. "
                "Name a class or a function that builds it instead"
            )
        code = compile(ast.Module([statement.node], []), self.path, "exec", self.flags, dont_inherit=True)
        before = dict(self.namespace)
        exec(code, self.namespace)
        self.failed.pop(index, None)
        self.ran[index] = {
            name: value
            for name, value in self.namespace.items()
            if name not in before or before[name] is not value or name in statement.replaces
        }

    @contextlib.contextmanager
    def as_if_run(self) -> Iterator[None]:
        """With no arguments, so that a parser gives its defaults. Jupyter starts in a notebook's folder."""
        arguments, sys.argv = sys.argv, [self.path]
        try:
            with (
                sparing_scripts(),
                contextlib.chdir(self.file.parent) if self.notebook else contextlib.nullcontext(),
            ):
                yield
        finally:
            sys.argv = arguments

    def starred(self, importer: dict[str, Any]) -> list[str]:
        """What a star import takes: all that is there, and whatever else the importing file mentions."""
        mentioned = set(re.findall(r"\w+", "".join(linecache.getlines(importer.get("__file__", "")))))
        trained = {name for s in self.slicer.statements if s.trains_or_saves for name in s.binds}
        self.provide((mentioned & self.slicer.names) - trained)
        return [name for name in self.namespace if not name.startswith("_")]

    def place(self, line: int) -> str:
        return "cell {}, line {}".format(*self.notebook.places[line - 1]) if self.notebook else f"line {line}"

    def notes(self) -> list[str]:
        """What did not run. A definition that nothing needs changes nothing, so it goes unsaid."""
        statements = self.slicer.statements
        idle = [
            s for i, s in enumerate(statements) if i not in self.ran and (i in self.failed or not s.harmless)
        ]
        spans = [*self.slicer.work, *(lines_of(statement.node) for statement in idle)]
        spans += [(line, line) for line in (self.notebook.left_out if self.notebook else ())]
        notes = [f"Skipped in {self.file.name}: {self.listed(spans)}."] if spans else []
        for (line, _), names in self.slicer.work.items():
            if used := ", ".join(sorted(names & self.settled)):
                notes.append(f"The target reads {used}, which the skipped {self.place(line)} would have set.")
        if error := next(iter(self.failed.values()), None):
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            notes[0] += f" Some of these were tried, and failed ({reason})."
        return notes

    def listed(self, spans: list[tuple[int, int]]) -> str:
        """Lines or cells. Skipped lines with nothing run between them make one range."""
        ran = {self.slicer.statements[index].node.lineno for index in self.ran}
        if self.notebook:
            cells = [self.notebook.places[first - 1][0] for first, _ in spans]
            spans, ran = [(cell, cell) for cell in cells], {self.notebook.places[n - 1][0] for n in ran}
        ranges: list[list[int]] = []
        for first, last in sorted(spans):
            if ranges and ran.isdisjoint(range(ranges[-1][1] + 1, first)):
                ranges[-1][1] = max(last, ranges[-1][1])
            else:
                ranges.append([first, last])
        texts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
        more = f" and {len(texts) - MOST_PLACES} more places" if len(texts) > MOST_PLACES else ""
        unit = "statements in cell" if self.notebook else "line"
        return f"{unit}{'s' * (len(texts) > 1 or '-' in texts[0])} {', '.join(texts[:MOST_PLACES])}{more}"


class OnDemand(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        script = super().__getattribute__("__spec__").loader
        if name in script.slicer.names:
            if name not in script.settled:
                script.provide([name])
        elif name == "__all__":
            return script.starred(sys._getframe(1).f_globals)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, ModuleType):  # which the import of a submodule sets on its package
            getattr(self, name, None)  # so that the file's own value does not come later, and win
        super().__setattr__(name, value)


def any_work_was_skipped() -> bool:
    modules = (module for module in list(sys.modules.values()) if type(module) is OnDemand)
    return any(vars(module)["__spec__"].loader.does_work for module in modules)


class Finder:
    """Takes over the files that targets name, and those of the user's other files that are scripts."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] in (*sys.stdlib_module_names, "attnspec"):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and type(spec.loader) is SourceFileLoader):
            return None
        if is_installed(file := Path(spec.origin).resolve()):
            return None
        spec.loader = script = Script(name, file)
        return spec if file in NAMED or script.does_work else None


@contextlib.contextmanager
def sparing_scripts() -> Iterator[None]:
    sys.meta_path.insert(0, Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(Finder)
