"""Loads `file.py:name`, `lesson.ipynb:name` or `package.module:name`, or `hf:NAME_OR_FOLDER`."""

import ast
import importlib
import inspect
import re
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.installed import is_installed
from attnspec.core.options import require_one_of
from attnspec.loading.effects import READ
from attnspec.loading.packages import import_file as import_file
from attnspec.loading.packages import import_named
from attnspec.loading.scripts import USED, Script, sparing_scripts

FILES = (".py", ".ipynb")
INIT_INPUTS = "get_init_inputs"  # KernelBench's name for what gives a class its arguments
TARGET = re.compile(r"(?P<source>.+?\.(?:py|ipynb)|[\w.]+):(?P<expression>.+)", re.DOTALL)
EXPRESSION_PARTS = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Attribute, ast.Load, ast.Constant),
    *(ast.Tuple, ast.List, ast.Dict, ast.UnaryOp, ast.USub),
)


@dataclass(frozen=True)
class Pretrained:
    """A transformers model. The decoder builds it, because the settings say with which weights."""

    name: str

    def __call__(self, input_ids: Any) -> Any:
        """Targets are callable, and told apart by their signatures."""
        raise AuditError(f"hf:{self.name} is a language model. Audit it with --as decoder.")


def parse(target: str) -> tuple[str, ast.Expression] | Pretrained:
    """Everything that can be checked without running the user's code."""
    if target.strip().startswith("hf:"):
        if not (name := target.strip().removeprefix("hf:")):
            raise AuditError("hf: needs a model's name or folder, such as hf:distilbert/distilgpt2.")
        return Pretrained(str(Path(name).expanduser()) if name.startswith("~") else name)
    if not (match := TARGET.fullmatch(target.strip())):
        raise AuditError(f"{target!r} is not a target. Write file.py:name, file.ipynb:name or module:name.")
    source = match["source"]
    if source.endswith(FILES) and not Path(source).expanduser().is_file():
        raise AuditError(f"There is no file {source}. Paths start from {Path.cwd()}.")
    try:
        expression = ast.parse(match["expression"].strip(), mode="eval")
    except SyntaxError as error:
        raise AuditError(f"Cannot read {match['expression']!r}: {error.msg}.") from None
    if not all(isinstance(node, EXPRESSION_PARTS) for node in ast.walk(expression)):
        raise AuditError(f"{match['expression']!r} must be a name, or a call built from names and literals.")
    return source, expression


@dataclass(frozen=True)
class Loaded:
    thing: Any
    source: str
    expression: ast.Expression  # that gave it
    module: ModuleType
    borrowed: set[str]  # the names in the target that are torch's, and not the file's
    scripts: list[Script]  # the files that ran only in part

    def notes(self) -> list[str]:
        return [note for script in self.scripts for note in script.notes()]


latest: Loaded | None = None


def load(target: str) -> Any:
    parsed = parse(target)
    return parsed if isinstance(parsed, Pretrained) else load_from(target, *parsed).thing


def notes_on_loading(thing: Any) -> list[str]:
    """What was skipped, if `thing` is the target that was loaded last."""
    return latest.notes() if latest and latest.thing is thing else []


def beside_the_target(thing: Any, name: str) -> str | None:
    """The target for `name` in the same file, if `thing` is the target that was loaded last."""
    is_there = latest and latest.thing is thing and defines(latest.module, name)
    return f"{latest.source}:{name}" if latest and is_there else None


def defines(module: ModuleType, name: str) -> bool:
    """Without running any more of it."""
    script = getattr(module.__spec__, "loader", None)
    return name in vars(module) or (isinstance(script, Script) and name in script.slicer.names)


def load_from(target: str, source: str, expression: ast.Expression) -> Loaded:
    global latest
    USED.clear()
    READ.clear()
    try:
        is_file = source.endswith(FILES)
        module = import_file(Path(source).expanduser(), whole=False) if is_file else import_named(source)
        names = sorted({node.id for node in ast.walk(expression) if isinstance(node, ast.Name)})
        if isinstance(script := getattr(module.__spec__, "loader", None), Script):
            script.provide(names)
        scope = {name: getattr(module, name) for name in names if hasattr(module, name)}
        borrowed = {"torch"} & set(names) - scope.keys()
        scope |= {name: importlib.import_module(name) for name in borrowed}
        for name in (name for name in names if name not in scope):
            refuse_unknown(name, source, module)
        with sparing_scripts():
            thing = eval(compile(expression, "<target>", "eval"), {"__builtins__": {}}, scope)
        if inspect.isclass(thing) and is_factory(thing) and awaits_init_inputs(thing, module):
            expression = ast.parse(f"{ast.unparse(expression)}(*{INIT_INPUTS}())", mode="eval")
            return load_from(f"{source}:{ast.unparse(expression)}", source, expression)
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        # What it lacks may be a file that a skipped line would have written.
        skipped = [note for script in USED.values() for note in script.notes() if isinstance(error, OSError)]
        raise AuditError("\n".join([f"Loading {target} failed: {explained(error)}", *skipped])) from None
    latest = Loaded(thing, source, expression, module, borrowed, list(USED.values()))
    return latest


def awaits_init_inputs(a_class: type, module: ModuleType) -> bool:
    return defines(module, INIT_INPUTS) and not needs_no_arguments(a_class)


def refuse_unknown(name: str, source: str, module: ModuleType) -> None:
    public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
    try:
        require_one_of(f"name in {source}:", name, public)
    except AuditError as unknown:
        failures = [error for script in USED.values() for error in script.failed.values()]
        causes = [f"A statement in it failed: {explained(error)}" for error in failures[:1]]
        raise AuditError("\n".join([str(unknown), *causes])) from None


def autograd_function(thing: Any) -> Any:
    """The `autograd.Function` that `thing` is, or whose `apply` it is; else None."""
    import torch

    owner = thing.__self__ if inspect.ismethod(thing) and thing.__name__ == "apply" else thing
    return owner if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function) else None


def is_factory(thing: Any) -> bool:
    if inspect.isclass(thing):
        return not autograd_function(thing)
    return inspect.isfunction(thing) and needs_no_arguments(thing)


def instantiate(thing: Any) -> Any:
    """Call a class or a factory; leave anything else as it is."""
    if not callable(thing):
        raise AuditError(f"The target is a {type(thing).__name__}, which cannot be called.")
    if not is_factory(thing):
        return thing
    try:
        with sparing_scripts():
            return instantiate(thing())
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise AuditError(
            f"{thing.__name__}() failed: {explained(error)}\n"
            f"If it needs arguments, put them in the target: 'file.py:{thing.__name__}(32, 4)'."
        ) from None


def needs_no_arguments(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a decorated builtin
        return False
    return all(p.default is not p.empty or p.kind == p.VAR_KEYWORD for p in parameters)


def explained(error: BaseException) -> str:
    """The error, and the last line of the user's code that it passed through."""
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not f.filename.startswith((ours, "<")) and "importlib" not in f.filename]
    if not theirs:
        return f"{type(error).__name__}: {error}"
    last = next((f for f in reversed(theirs) if not is_installed(Path(f.filename))), theirs[-1])
    script = USED.get(Path(last.filename))
    place = script.place(last.lineno or 1) if script else f"line {last.lineno}"
    return f"{type(error).__name__}: {error} ({last.filename}, {place})"
