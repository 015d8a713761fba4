"""Loads `file.py:name` or `package.module:name`, where the name may be a call, or `hf:NAME_OR_FOLDER`."""

import ast
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.options import require_one_of

TARGET = re.compile(r"(?P<source>.+?\.py|[\w.]+):(?P<expression>.+)", re.DOTALL)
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
        raise AuditError(f"{target!r} is not a target. Write file.py:name or package.module:name.")
    source = match["source"]
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise AuditError(f"There is no file {source}. Paths start from {Path.cwd()}.")
    try:
        expression = ast.parse(match["expression"].strip(), mode="eval")
    except SyntaxError as error:
        raise AuditError(f"Cannot read {match['expression']!r}: {error.msg}.") from None
    if not all(isinstance(node, EXPRESSION_PARTS) for node in ast.walk(expression)):
        raise AuditError(f"{match['expression']!r} must be a name, or a call built from names and literals.")
    return source, expression


def load(target: str) -> Any:
    if isinstance(parsed := parse(target), Pretrained):
        return parsed
    source, expression = parsed
    try:
        module = import_file(Path(source).expanduser()) if source.endswith(".py") else import_named(source)
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        for name in sorted(names):
            if not hasattr(module, name):
                public = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
                require_one_of(f"name in {source}:", name, public)
        scope = {name: getattr(module, name) for name in names}
        return eval(compile(expression, "<target>", "eval"), {"__builtins__": {}}, scope)
    except AuditError:
        raise
    except (Exception, SystemExit) as error:
        raise AuditError(f"Loading {target} failed: {explained(error)}") from None


def import_named(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def import_file(path: Path) -> ModuleType:
    """Import it as its own programs would: beside its siblings, and inside its package."""
    path = path.resolve()
    root = path.parent
    package: list[str] = []
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, package = root.parent, [root.name, *package]
    sys.path.insert(0, str(root))
    sys.path.extend([str(path.parent), str(Path.cwd())])
    name = ".".join([*package, path.stem.replace(".", "_")])
    if (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name += "_target"  # such as a user's own random.py
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def instantiate(thing: Any) -> Any:
    """Call a class or a factory; leave anything else as it is."""
    if not callable(thing):
        raise AuditError(f"The target is a {type(thing).__name__}, which cannot be called.")
    if inspect.isclass(thing) and hasattr(thing, "apply") and hasattr(thing, "backward"):
        raise AuditError(f"{thing.__name__} is an autograd function. Audit the function that applies it.")
    if inspect.isclass(thing) or (inspect.isfunction(thing) and needs_no_arguments(thing)):
        try:
            return instantiate(thing())
        except AuditError:
            raise
        except (Exception, SystemExit) as error:
            raise AuditError(
                f"{thing.__name__}() failed: {explained(error)}\n"
                f"If it needs arguments, put them in the target: 'file.py:{thing.__name__}(32, 4)'."
            ) from None
    return thing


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
    place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {error}{place}"
