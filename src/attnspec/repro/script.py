"""The text around a recorded program: its header, its helpers and the lines that load the subject."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.subject import Subject
from attnspec.core.targets import Pretrained, import_file, instantiate, load, parse
from attnspec.report.model import Check
from attnspec.repro import prelude
from attnspec.repro.decoders import pretrained_model
from attnspec.repro.program import Unwritable

MODULES = "base64 copy faulthandler importlib lzma multiprocessing os random sys tempfile types"
TOLD = ("clause", "detail", "diagnosis")
LOADING = "# The subject. Edit these lines to try another version.\n"


class InSource(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Attribute(ast.Name("source"), node.id)


def loading(target: str, subject: Subject) -> tuple[str, Any]:
    """The lines that leave the target in `subject`, and what they leave there."""
    try:
        parsed, thing = parse(target), load(target)
        built = instantiate(thing)
    except AuditError as error:
        raise Unwritable(str(error)) from None
    if isinstance(parsed, Pretrained):
        lines, built = pretrained_model(parsed.name, subject)
        return LOADING + lines, built
    module, expression = parsed
    root = Path.cwd()
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        module = import_file(path).__name__
        root = path.parents[module.count(".")]
    spelt = ast.unparse(InSource().visit(expression)) + "()" * (built is not thing)
    lines = f"sys.path.insert(0, {str(root)!r})\nsource = importlib.import_module({module!r})\n"
    return f"{LOADING}{lines}subject = {spelt}\n{bridge(subject)}", built


def bridge(subject: Subject) -> str:
    if (framework := subject.conventions.get("framework", "torch")) == "torch":
        return ""
    source = inspect.getsource(importlib.import_module(f"attnspec.frameworks.{framework}"))
    return f"\n{source}\n\nsubject = bridged(subject)\n"


def written(check: Check, seed: int, loader: str, body: str) -> str:
    """Whatever the subject or the user wrote appears only through `repr`."""
    found = [f"# {label}: {text!r}" for label, text in vars(check).items() if text and label in TOLD]
    helpers: list[str] = []
    for name, function in reversed(vars(prelude).items()):  # each uses only those above it
        if inspect.isfunction(function) and re.search(rf"\b{name}\(", "".join([body, *helpers])):
            helpers.insert(0, inspect.getsource(function))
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
