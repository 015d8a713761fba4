"""The text around a recorded program: its header, its helpers and the lines that load the subject."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from attnspec.core import installed
from attnspec.core.bridges import bridges
from attnspec.core.errors import AuditError
from attnspec.core.subject import Subject
from attnspec.inside import copies
from attnspec.loading import adapters, effects, names, notebooks, packages, scripts, slices
from attnspec.loading.targets import (
    FILES,
    Loaded,
    Pretrained,
    autograd_function,
    instantiate,
    load_from,
    parse,
)
from attnspec.report.model import Check
from attnspec.repro import prelude
from attnspec.repro.program import Unwritable

if TYPE_CHECKING:
    from attnspec.repro.reproducing import Reproducing

MODULES = (
    "base64 copy dis faulthandler importlib inspect lzma multiprocessing os pathlib random sys tempfile types"
)
TOLD = ("clause", "detail", "diagnosis")
LOADING = "# The subject. Edit these lines to try another version.\n"


class InSource(ast.NodeTransformer):
    def __init__(self, borrowed: set[str]) -> None:
        self.borrowed = borrowed

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if node.id in self.borrowed else ast.Attribute(ast.Name("source"), node.id)


def loading(target: str, kind: "Reproducing") -> tuple[str, Any]:
    """The lines that leave the target in `subject`, and what they leave there."""
    try:
        if isinstance(parsed := parse(target), Pretrained):
            lines, built = kind.pretrained(parsed.name)
            return LOADING + lines, built
        source, expression = parsed
        loaded = load_from(target, source, expression)
        built = instantiate(loaded.thing)
    except AuditError as error:
        raise Unwritable(str(error)) from None
    spelt = ast.unparse(InSource(loaded.borrowed).visit(loaded.expression)) + "()" * (
        built is not loaded.thing
    )
    return f"{importing(source, loaded)}subject = {spelt}\n{adapting(built)}{bridge(kind.subject)}", built


def importing(source: str, loaded: Loaded) -> str:
    """A plain import, where that does just what the audit did."""
    name, is_whole = loaded.module.__name__, not (loaded.notes() or scripts.any_work_was_skipped())
    if source.endswith(FILES):
        file = Path(source).expanduser().resolve()
        root, *others = packages.search_path(file)
        is_plain = is_whole and file == root.joinpath(*name.split(".")).with_suffix(".py")
        call = f"import_file(pathlib.Path({str(file)!r}), whole=False)"
    else:
        root, others, is_plain, call = Path.cwd(), [], is_whole, f"import_named({name!r})"
    paths = f"sys.path.insert(0, {str(root)!r})\n"
    paths += f"sys.path += {list(map(str, others))!r}\n" if others else ""
    if is_plain:
        return f"{LOADING}{paths}source = importlib.import_module({name!r})\n"
    return f"{carried_loader()}\n\n{LOADING}{paths}source = loader().{call}\n"


def carried_loader() -> str:
    """The loader itself, since a list of lines to skip would be stale once the subject is fixed."""
    parts = []
    for module in (installed, names, effects, slices, notebooks, scripts, packages):
        for node in ast.parse(inspect.getsource(module)).body[1:]:
            if not (isinstance(node, ast.ImportFrom) and str(node.module).startswith("attnspec")):
                parts.append(re.sub(r"\n\s*\n", "\n", ast.unparse(node)))
    parts.append("return types.SimpleNamespace(import_file=import_file, import_named=import_named)")
    about = '"""Runs only what the subject needs of its file. Nothing in here bears on the fault."""'
    return "def loader():\n" + textwrap.indent("\n".join([about, *parts]), "    ") + "\n"


def adapting(built: Any) -> str:
    if function := autograd_function(built):
        owner = "subject" if function is built else "subject.__self__"
        return f"\n{inspect.getsource(adapters.applied)}\n\nsubject = applied({owner})\n"
    if isinstance(built, torch.nn.Module) and any(map(adapters.first_keyword, built.modules())):
        helpers = map(inspect.getsource, (adapters.first_keyword, adapters.take_first_by_position))
        return "\n\n".join(["", *helpers, "take_first_by_position(subject)\n"])
    return ""


def bridge(subject: Subject) -> str:
    if (framework := subject.conventions.get("framework", "torch")) == "torch":
        return ""
    source = inspect.getsource(importlib.import_module(bridges()[framework]))
    source = re.sub(r"^from __future__ .*", "", source, flags=re.MULTILINE)  # only a file may start so
    return f"\n{source}\n\nsubject = bridged(subject, print)\n"


def written(check: Check, seed: int, loader: str, body: str) -> str:
    """Whatever the subject or the user wrote appears only through `repr`."""
    found = [f"# {label}: {text!r}" for label, text in vars(check).items() if text and label in TOLD]
    helpers: list[str] = []
    for name, function in reversed(vars(prelude).items()):  # each uses only those above it
        if inspect.isfunction(function) and re.search(rf"\b{name}\(", "".join([body, *helpers])):
            helpers.insert(0, inspect.getsource(function))
    if "copy_of(" in loader + body:
        helpers.insert(0, inspect.getsource(copies).split("\n", 2)[2])
    code = "\n\n".join(
        [*helpers, f"torch.set_num_threads(1)\ntorch.manual_seed({seed})\n\n{loader}\n{body}\n"]
    )
    imports = [f"import {name}" for name in MODULES.split() if re.search(rf"\b{name}\.", code)]
    imports += ["", "import torch"] + ["import transformers"] * ("transformers.AutoModel" in loader)
    if "sdpa_kernel(" in body:
        imports.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
    title = '"""Written by attnspec. It fails while the fault is there, and passes once it is fixed."""'
    return "\n".join([title, *found, "", *imports, "", "", code + 'print("ok")', ""])


def guarded(body: str, timeout: float) -> str:
    """For a subject that may hang, or ask to exit with status 0."""
    return (
        f"faulthandler.enable()\nfaulthandler.dump_traceback_later({timeout!r}, exit=True)\n"
        f"try:\n{textwrap.indent(body, '    ')}\n"
        'except SystemExit:\n    sys.exit("FAIL: it called sys.exit")\n'
        "finally:\n    faulthandler.cancel_dump_traceback_later()"
    )


def unless_refused(body: str) -> str:
    return (
        f"try:\n{textwrap.indent(body, '    ')}\n"
        "except Exception as error:\n    if not is_on_purpose(error):\n        raise"
    )
