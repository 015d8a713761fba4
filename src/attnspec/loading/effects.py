"""What a statement may do besides binding names: change an object, change the process, or do a script's work.

The user's own functions are read. Those of libraries are judged by what they are called.
"""

import ast
import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.core.installed import is_installed
from attnspec.loading.names import (
    Definition,
    Function,
    Import,
    arguments_of,
    body_of,
    bound_by,
    declared_global,
    dotted,
    executed,
    imported_by,
)

# Ends of dotted names. Training and saving never run. A chore runs only for a value that the target needs.
TRAINS_OR_SAVES = re.compile(
    r"(\.backward|autograd\.grad|(opt|scaler)\w*\.step|\.fit|(?i:trainer)\.(train|run)"
    r"|\.(save|savez|savefig|save_(file|model|pretrained|checkpoint)|push_to_hub)|(pickle|joblib)\.dump)$"
)
TRAINING_FUNCTION = re.compile(
    r"(run_)?(train|training|finetune|fit)(_(model|loop|step|epoch|one_epoch)\w*)?"
)
CHORE = re.compile(
    r"(\.parse_(known_)?args|\.(show|generate|write|write_text|write_bytes|to_csv|urlretrieve|urlopen)"
    r"|download\w*|load_dataset|requests\.\w+|subprocess\.\w+|os\.(system|remove)|shutil\.(rmtree|move|copy\w*)"
    r"|wandb\.init|init_process_group|^input|^(sys\.)?exit)$"
)
CHANGES = re.compile(
    r"_*((set|setup|enable|disable|use|allow|register|patch|monkey_?patch|apply|install|configure|init|replace"
    r"|add|remove|update|override|inject|swap|convert|freeze|tie)(_\w+)?|\w+_(patch|norm)_?|load_\w+|\w*[^_]_"
    r"|setattr|delattr|setdefault|append|extend|insert|pop|clear|chdir|putenv|addsitedir|load_inline)"
)
MOVES = re.compile(r"to|type|half|float|double|bfloat16|cuda|cpu")
GIVES_A_PART = re.compile(
    rf"(named_)?(parameters|buffers|modules|children)|state_dict|values|items|get(_\w+)?|eval|train|view|detach"
    rf"|{MOVES.pattern}"
)
PASSES_ON = ("enumerate", "zip", "list", "tuple", "reversed", "sorted", "iter", "next", "getattr", "vars")
# The audit sets the mode itself, and clears gradients.
ONLY_LOOKS = re.compile(
    r"print|pprint|display|help|summary|len|type|repr|isinstance|eval|train|zero_grad|forward|info|debug|warn\w*"
    r"|(assert|test|check|plot|bench|do_bench)\w*|allclose|equal|(grad)+check|opcheck|size|item|keys|numel"
)
DISPLAYS = ("matplotlib", "seaborn", "plotly", "altair", "pandas", "IPython", "wandb", "tqdm", "logging")
ARGUMENTS = "<arguments>"
PROCESS = "<process>"  # stands for all state outside the file
READ: dict[Path, "Reader"] = {}  # the user's other files, since the latest target began to load


@dataclass
class Effects:
    changes: set[str] = field(default_factory=set)  # names whose objects it may change
    assigns: set[str] = field(default_factory=set)  # through `global`; `*` if it cannot be told which
    trains_or_saves: bool = False
    chore: bool = False

    def add_work(self, other: "Effects") -> None:
        self.trains_or_saves |= other.trains_or_saves
        self.chore |= other.chore

    @property
    def works(self) -> bool:
        return self.trains_or_saves or self.chore


class Reader:
    """Reads a file's statements in order, and remembers which names stand for parts of which."""

    def __init__(self, tree: ast.Module, file: Path) -> None:
        self.file = file
        self.homes: dict[str, Reader | None] = {}
        self.imports: dict[str, str] = {}
        self.functions: dict[str, list[Function]] = {}  # what calling each name may run
        self.methods: dict[str, list[Function]] = {}
        self.known: dict[Function, Effects] = {}
        self.aliases: dict[str, set[str]] = {}
        self.own: set[str] = set()
        self.inert: set[str] = set()  # numbers, strings and functions, which passing around does not change
        for node in ast.walk(tree):
            if isinstance(node, Import):
                self.imports |= imported_by(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.own.add(node.id)
            elif isinstance(node, Definition | ast.arg):
                self.own.add(node.arg if isinstance(node, ast.arg) else node.name)
        for node in executed(tree, into_scopes=False):
            self.learn(node)

    def learn(self, node: ast.AST) -> None:
        if isinstance(node, ast.ClassDef):
            self.functions.setdefault(node.name, [])
            for method in (part for part in node.body if isinstance(part, ast.FunctionDef)):
                self.methods.setdefault(method.name, []).append(method)
                if method.name in ("__new__", "__init__", "__post_init__"):
                    self.functions[node.name].append(method)
        elif isinstance(node, ast.FunctionDef):
            self.functions.setdefault(node.name, []).append(node)
            self.inert.add(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value:
            self.inert |= bound_by(node)

    def home_of(self, name: str) -> "Reader | None":
        """The user's file that an imported dotted name comes from."""
        module = name.strip(".").rpartition(".")[0]
        if module not in self.homes:
            folders = [*self.file.parents, *(up / "src" for up in self.file.parents), Path.cwd()]
            bases = [folder.joinpath(*module.split(".")) for folder in folders if module]
            files = (file for base in bases for file in (Path(f"{base}.py"), base / "__init__.py"))
            file = next((file for file in files if file.is_file() and not is_installed(file)), None)
            if file and file not in READ:
                with contextlib.suppress(SyntaxError):  # which its import will report
                    READ[file] = Reader(ast.parse(file.read_bytes()), file)
            self.homes[module] = READ.get(file) if file else None
        return self.homes[module]

    def of_imported(self, name: str) -> Effects | None:
        """What a function from another of the user's files does. `ARGUMENTS` stands for what it is given."""
        home, passed = self.home_of(name), set()
        verb = name.rpartition(".")[2]
        while home and verb not in home.functions and verb in home.imports and home not in passed:
            passed.add(home)  # it only hands the name on
            name = home.imports[verb]
            home, verb = home.home_of(name), name.rpartition(".")[2]
        if not (home and verb in home.functions):
            return None
        found = Effects()
        for function in home.functions[verb]:
            inside, parameters = home.of_function(function), set(arguments_of(function))
            found.add_work(inside)
            found.changes |= {ARGUMENTS} if inside.changes & parameters - {"self", "cls"} else set()
            found.changes |= (
                {PROCESS} if inside.assigns or home.lasting(inside.changes - parameters) else set()
            )
        return found

    def lasting(self, names: set[str]) -> bool:
        """Whether a change to one of these could matter to a computation."""
        return any(self.imports.get(name, name).partition(".")[0] not in DISPLAYS for name in names)

    def is_foreign(self, name: str) -> bool:
        """Imported, perhaps by a star, or built in."""
        return name in self.imports or name not in self.own

    def holders(self, node: ast.AST) -> set[str]:
        """The names whose objects this expression may be, or be a part of."""
        if isinstance(node, ast.Name):
            return {node.id}
        if isinstance(node, ast.Call):
            if dotted(node.func) in PASSES_ON:
                return {name for given in node.args for name in self.holders(given)}
            if isinstance(node.func, ast.Attribute) and GIVES_A_PART.fullmatch(node.func.attr):
                return {name for name in self.holders(node.func) if not self.is_foreign(name)}
            return set()
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
            return self.holders(node.value)
        if isinstance(node, ast.Tuple | ast.List | ast.Dict | ast.IfExp | ast.BoolOp):
            return {name for part in ast.iter_child_nodes(node) for name in self.holders(part)}
        return set()

    def of_statement(self, statement: ast.stmt) -> Effects:
        found = self.of_nodes(list(executed(statement)), self.aliases)
        shared = {name for name in found.changes if self.is_foreign(name)}
        if self.lasting(shared):
            found.changes.add(PROCESS)
        # A seed inside a demonstration is no reason to run the demonstration.
        if isinstance(statement, ast.Expr) and "seed" in dotted(statement.value).rpartition(".")[2]:
            found.changes.add(PROCESS)
        found.changes -= shared - {PROCESS}
        return found

    def of_function(self, function: Function) -> Effects:
        """Its `changes` hold the names of the arguments that it changes, too."""
        if function not in self.known:
            self.known[function] = Effects()  # what a recursive call adds
            body = body_of(function)
            found = self.of_nodes([node for part in body for node in ast.walk(part)], {})
            found.assigns |= declared_global(function)
            inner = (node for part in body for node in ast.walk(part) if isinstance(node, Function))
            local = bound_by(*body).union(*(bound_by(*body_of(f)) | set(arguments_of(f)) for f in inner))
            found.changes -= local - found.assigns - set(arguments_of(function)) - self.imports.keys()
            self.known[function] = found
        return self.known[function]

    def of_nodes(self, nodes: list[ast.AST], aliases: dict[str, set[str]]) -> Effects:
        found = Effects()
        unused = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                found.changes |= self.holders(node)
                found.assigns |= {"*"} if dotted(node) == "globals" else set()
            elif isinstance(node, ast.Call):
                given = [*node.args, *(keyword.value for keyword in node.keywords)]
                self.add_call(found, node.func, given, for_effect=node in unused)
            elif isinstance(node, Definition):
                self.add_definition(found, node)
            elif isinstance(node, ast.Assign | ast.AnnAssign | ast.For | ast.comprehension):
                self.add_aliases(aliases, node)
        found.changes = found.changes.union(*(aliases.get(name, ()) for name in found.changes))
        return found

    def add_aliases(
        self, aliases: dict[str, set[str]], node: ast.Assign | ast.AnnAssign | ast.For | ast.comprehension
    ) -> None:
        value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else node.iter
        holders = self.holders(value) - self.inert if value else set()
        holders = holders.union(*(aliases.get(name, ()) for name in holders))
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = bound_by(*targets)
        for name in names:
            aliases[name] = holders | (names if len(targets) > 1 else set())

    def add_definition(self, found: Effects, node: Definition) -> None:
        """Decorators, metaclasses and base classes may all enter it in a registry."""
        for decorator in node.decorator_list:
            callee = decorator.func if isinstance(decorator, ast.Call) else decorator
            registering = Effects()  # any work in a decorator waits until the function is called
            self.add_call(registering, callee, [], for_effect=True)
            found.changes |= registering.changes
        if isinstance(node, ast.ClassDef) and (parents := {dotted(b) for b in node.bases} & self.own):
            metaclasses = [f for made in self.methods.values() for f in made if "bases" in arguments_of(f)]
            for hook in (*self.methods.get("__init_subclass__", ()), *metaclasses):
                found.changes |= parents | (self.of_function(hook).changes - set(arguments_of(hook)))

    def add_call(self, found: Effects, callee: ast.expr, given: list[ast.expr], *, for_effect: bool) -> None:
        root, dot, rest = dotted(callee).partition(".")
        name = self.imports.get(root, root) + dot + rest
        verb, is_method = name.rpartition(".")[2], isinstance(callee, ast.Attribute)
        is_foreign = bool(root) and self.is_foreign(root) and root not in self.functions
        every = {holder for argument in given for holder in self.holders(argument)}
        arguments = {n for n in every if verb == "setattr" or not (n in self.inert or self.is_foreign(n))}
        found.add_work(
            Effects(trains_or_saves=bool(TRAINS_OR_SAVES.search(name)), chore=bool(CHORE.search(name)))
        )
        if name in ("exec", "globals.update"):
            found.assigns.add("*")
            return
        if root in self.imports and is_foreign and (imported := self.of_imported(name)):
            found.add_work(imported)
            found.changes |= (imported.changes & {PROCESS}) | (
                every if ARGUMENTS in imported.changes else set()
            )
            return
        found.trains_or_saves |= is_foreign and bool(TRAINING_FUNCTION.fullmatch(verb))
        if is_method and not is_foreign:  # its class may be in another of the user's files
            for home in filter(None, map(self.home_of, self.imports.values())):
                for method in home.methods.get(verb, ()) if for_effect and not verb.startswith("__") else ():
                    found.add_work(home.of_function(method))
        own = [] if is_foreign else (self.methods if is_method else self.functions).get(verb, [])
        for function in own:
            inside, parameters = self.of_function(function), set(arguments_of(function))
            found.add_work(inside)
            found.assigns |= inside.assigns
            found.changes |= inside.changes - parameters
            if inside.changes & parameters - {"self", "cls"}:
                found.changes |= every
            if inside.changes & {"self", "cls"} and is_method:
                found.changes |= self.holders(callee)
        if name.startswith("torch.library."):
            found.changes |= set() if verb == "opcheck" else {PROCESS}
        elif own or ONLY_LOOKS.fullmatch(verb):
            return
        elif is_foreign:
            is_functional = name.startswith("torch.nn.functional.") or verb in ("add", "load_dataset")
            changing = bool(CHANGES.fullmatch(verb)) and not is_functional
            found.changes |= arguments if changing or for_effect else set()
            # A call that is given nothing of the file's, or whose verb says so, changes its own library.
            in_place = verb.endswith(("_", "attr")) or (verb.startswith("load_") and not for_effect)
            if changing and not in_place and (for_effect or not arguments):
                found.changes.add(root)
        elif is_method and (for_effect or CHANGES.fullmatch(verb) or MOVES.fullmatch(verb)):
            found.changes |= self.holders(callee)
