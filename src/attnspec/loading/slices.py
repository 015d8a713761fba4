"""Which of a file's top-level statements a name depends on."""

import ast
import builtins
import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from attnspec.loading.effects import PROCESS, Reader
from attnspec.loading.names import Definition, Import, bound_by, dotted, executed, read_by

READS_ANY_NAME = {"globals", "eval", "exec"}
Lines = tuple[int, int]


@dataclass
class Statement:
    node: ast.stmt
    binds: set[str]  # perhaps; `*` stands for any name
    replaces: set[str]  # for certain
    changes: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    reads_later: set[str] = field(default_factory=set)  # in its functions
    harmless: bool = False  # so it is tried even if nothing needs it
    trains_or_saves: bool = False


def lines_of(node: ast.stmt) -> Lines:
    return node.lineno, node.end_lineno or node.lineno


def is_main_guard(node: ast.AST) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(node, ast.If) and ast.unparse(node.test).split(" and ")[0] in tests


def is_harmless(node: ast.stmt) -> bool:
    """It only imports, defines, names or prints."""
    is_optional_import = isinstance(node, ast.Try | ast.If) and all(isinstance(n, Import) for n in node.body)
    if is_optional_import or isinstance(node, Definition):
        return True
    acts = (ast.Call, ast.For, ast.While, ast.With, ast.Raise, ast.Assert, ast.Delete, ast.Await)
    return all(dotted(inner) == "print" for inner in executed(node) if isinstance(inner, acts))


class Slicer:
    def __init__(self, tree: ast.Module, file: Path) -> None:
        self.reader = Reader(tree, file)
        self.work: dict[Lines, set[str]] = {}  # what never runs, with the names that it would have bound
        self.statements = [self.described(node) for node in self.without_work(tree.body)]
        self.names = {name for statement in self.statements for name in statement.binds}

    def without_work(self, block: list[ast.stmt]) -> Iterator[ast.stmt]:
        """Cuts out training, saving and chores that give no value, however deep in `if`, `with` or `try`."""
        for node in block:
            if isinstance(node, ast.If) and is_main_guard(node):
                yield from self.without_work(node.orelse)
                continue
            effects = self.reader.of_nodes(list(executed(node)), {})
            is_loop = isinstance(node, ast.For | ast.While)
            if not effects.works or isinstance(node, Definition):
                yield node
            elif (is_loop and effects.trains_or_saves) or isinstance(node, ast.Expr):
                self.work[lines_of(node)] = bound_by(node) | effects.assigns
            elif hasattr(node, "body"):
                yield self.hollowed(node)
            elif effects.trains_or_saves and bound_by(node) & read_by(node)[0]:  # model = train(model)
                self.work[lines_of(node)] = bound_by(node) - read_by(node)[0]
            else:
                yield node

    def hollowed(self, node: ast.stmt) -> ast.stmt:
        node = copy.deepcopy(node)
        for part in (node, *getattr(node, "handlers", ())):
            for name in ("body", "orelse", "finalbody"):
                if block := getattr(part, name, None):
                    setattr(part, name, [*self.without_work(block)] or [ast.copy_location(ast.Pass(), node)])
        return node

    def described(self, node: ast.stmt) -> Statement:
        effects, binds = self.reader.of_statement(node), bound_by(node)
        is_certain = isinstance(node, ast.Assign | Definition | Import) or (
            isinstance(node, ast.AnnAssign) and node.value is not None
        )
        # `import a.b` adds to what `import a.c` bound.
        is_certain &= not (isinstance(node, ast.Import) and any("." in one.name for one in node.names))
        changes = set() if effects.trains_or_saves else effects.changes
        if isinstance(node, ast.AugAssign):
            changes |= binds
        return Statement(
            node,
            binds | effects.assigns,
            binds if is_certain else set(),
            changes,
            *read_by(node),
            harmless=is_harmless(node) and not effects.works,
            trains_or_saves=effects.trains_or_saves and not isinstance(node, Definition),
        )

    def sources(self, name: str, read_at: int, used_at: int) -> Iterator[int]:
        """The statements that make what `name` holds at one place, or change it before it is used."""
        for index in reversed(range(read_at)):
            statement = self.statements[index]
            by_star = "*" in statement.binds and not hasattr(builtins, name)
            if by_star or name in statement.binds or name in statement.changes:
                yield index
            if name in statement.replaces:
                break
        for index in range(read_at, used_at):
            if name in self.statements[index].replaces:
                break
            if name in self.statements[index].changes:
                yield index

    def needed(self, names: Collection[str], end: int) -> tuple[set[int], set[str]]:
        """The statements before `end` that `names` need, and the names that must be right by then."""
        kept: set[int] = set()
        seen: set[tuple[str, int, int]] = set()
        waiting = [(name, end, end) for name in (*names, PROCESS)]
        while waiting:
            if (need := waiting.pop()) in seen:
                continue
            seen.add(need)
            name, read_at, used_at = need
            if name in READS_ANY_NAME and name not in self.names:
                plain = (s for s in self.statements[:read_at] if not s.trains_or_saves)
                waiting += [(other, read_at, used_at) for s in plain for other in s.binds - {"*"}]
            for index in self.sources(*need):
                kept.add(index)
                statement = self.statements[index]
                # What it reads may be called at once, or be kept and called whenever its result is.
                waiting += [(read, index, at) for read in statement.reads for at in (index, used_at)]
                waiting += [(read, used_at, used_at) for read in statement.reads_later]
                if name == PROCESS:  # such as a torch.library.Library, which later lines fill
                    waiting += [(bound, index + 1, end) for bound in statement.binds - {"*"}]
        return kept, {name for name, read_at, _ in seen if read_at == end}

    def can_run(self, index: int, ran: Collection[int]) -> bool:
        """Whether all that a statement reads is as it would be if the whole file had run."""
        reads = self.statements[index].reads
        return all(source in ran for name in reads for source in self.sources(name, index, index))
