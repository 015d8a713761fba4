"""Brings a script's copy of a module to the state in which the audit called it."""

import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnspec.repro.program import Program, Unwritable, frozen, plain

if TYPE_CHECKING:
    from attnspec.repro.reproducing import Reproducing


class Models:
    def __init__(self, program: Program, kind: "Reproducing") -> None:
        self.program, self.kind, self.subject, self.fresh = program, kind, kind.subject, kind.fresh
        self.states: dict[str, dict[str, Any]] = {}  # of each copy in the script
        self.copies: dict[str, nn.Module] = {}

    def name(self, callee: Any) -> str | None:
        """The script's name for `callee`, or None if its results count as constants."""
        if not isinstance(callee, nn.Module):
            return "subject"
        if self.kind.only_sizes_a_bound(callee):
            return None
        program = self.program
        if not program.knows(callee):
            path, origin = self.origin(callee)
            moves = [] if (device := self.subject.options.device) == "cpu" else [repr(device)]
            if len(dtypes := dtypes_of(callee)) == 1 and dtypes != dtypes_of(origin):
                moves += dtypes
            copied = f"copy_of({place('subject', path)})" + "".join(f".to({to})" for to in moves)
            program.call_it(callee, name := program.define("model", copied))
            self.copies[name], self.states[name] = callee, self.numbers(origin)
            for at, weight in self.kind.weights(callee).items():
                if is_lazy(dict(origin.named_parameters()).get(at, weight)):
                    program.do(f"{place(name, at)}.materialize({tuple(weight.shape)})")
        known = self.states[name := program.spell(callee)()]
        if known.get("training") != callee.training:
            program.do(f"{name}.{'train' if callee.training else 'eval'}()")
        known["training"] = callee.training
        for path, value in (self.numbers(callee) | self.kind.weights(callee)).items():
            if isinstance(value, Tensor):
                self.load(name, path, value, known)
            elif known.get(path, value) != value:
                program.do(f"{place(name, path)} = {plain(value)}")
                known[path] = value
        return name

    def name_weights(self) -> None:
        """A backward pass may ask for the gradients of those that the script did not have to write."""
        for name, module in self.copies.items():
            for path, weight in module.named_parameters():
                if not self.program.knows(weight):
                    self.program.call_it(weight, place(name, path))

    def origin(self, module: nn.Module) -> tuple[str, nn.Module]:
        """The part of the subject that `module` is a copy of."""
        parts = dict(self.fresh.named_modules()) if isinstance(self.fresh, nn.Module) else {}
        for path in parts:
            if type(parts.get(path)).__qualname__ == type(module).__qualname__:
                return path, parts[path]
        raise Unwritable(f"the law calls a {type(module).__name__} that is no part of the subject")

    def load(self, name: str, path: str, tensor: Tensor, known: dict[str, Any]) -> None:
        at, values = place(name, path), tensor.detach().clone()
        self.program.call_it(tensor, at)
        old = known.get(path)
        if old is None or old.dtype != values.dtype or not old.equal(values):
            known[path], source = values, frozen(values)
            self.program.do(lambda: f"{at}.data = {source()}")
        if tensor.requires_grad and f"{path} requires grad" not in known:
            known[f"{path} requires grad"] = True
            self.program.do(f"{at}.requires_grad_()")

    def maker(self, function: Any) -> str:
        """The script's name for a method of the subject's, or for a class that its file holds or imports."""
        if isinstance(owner := getattr(function, "__self__", None), nn.Module):
            return f"{self.name(owner) or 'subject'}.{function.__name__}"
        if hasattr(sys.modules.get(type(self.fresh).__module__), function.__name__):
            return f"sys.modules[type(subject).__module__].{function.__name__}"
        return f"importlib.import_module({function.__module__!r}).{function.__qualname__}"

    def name_part(self, value: Any) -> None:
        """Name an argument that the subject itself supplies: a copy of it, or something like its config."""
        if isinstance(value, nn.Module):
            self.name(value)
        elif hasattr(value, "__dict__") and not isinstance(value, Tensor):
            for name, held in getattr(self.fresh, "__dict__", {}).items():
                if type(held).__qualname__ == type(value).__qualname__:
                    self.program.call_it(value, place("subject", name))

    def numbers(self, module: nn.Module) -> dict[str, Any]:
        """The attributes that the audit may set."""
        parts = module.named_modules()
        held = {f"{at}.{key}".lstrip("."): value for at, part in parts for key, value in vars(part).items()}
        return {path: value for path, value in held.items() if type(value) in self.kind.settable}


def place(name: str, path: str) -> str:
    for part in filter(None, path.split(".")):
        name = f"{name}.{part}" if part.isidentifier() else f"getattr({name}, {part!r})"
    return name


def dtypes_of(module: nn.Module) -> list[str]:
    return sorted({str(p.dtype) for p in module.parameters() if p.is_floating_point()})
