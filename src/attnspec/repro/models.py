"""Brings a script's copy of a module to the state in which the audit called it."""

from typing import Any

from torch import Tensor, nn

from attnspec.repro.program import Program, frozen, plain


class Models:
    def __init__(self, program: Program, subject: Any, fresh: Any) -> None:
        self.program, self.subject, self.fresh = program, subject, fresh
        self.states: dict[str, dict[str, Any]] = {}  # of each copy in the script

    def name(self, callee: Any) -> str | None:
        """The script's name for `callee`, or None if its results count as constants."""
        if not isinstance(callee, nn.Module):
            return "subject"
        if self.measures_noise(callee):
            return None
        program = self.program
        if not program.knows(callee):
            copies = getattr(self.subject, "copies", {})
            cast = "".join(f".to(torch.{d})" for d in list(copies)[1:] if self.holds(callee, d))
            device = "" if (d := self.subject.options.device) == "cpu" else f".to({d!r})"
            program.call_it(callee, program.define("model", f"copy.deepcopy(subject){device}{cast}".__str__))
        name = program.spell(callee)()
        known = self.states.setdefault(name, self.numbers(self.fresh))
        if known.get("training") != callee.training:
            program.do(f"{name}.{'train' if callee.training else 'eval'}()".__str__)
        known["training"] = callee.training
        for path, value in (self.numbers(callee) | self.weights(callee)).items():
            if isinstance(value, Tensor):
                self.load(name, path, value, known)
            elif known.get(path, value) != value:
                program.do(f"{place(name, path)} = {plain(value)}".__str__)
                known[path] = value
        return name

    def load(self, name: str, path: str, tensor: Tensor, known: dict[str, Any]) -> None:
        at, values = place(name, path), tensor.detach().clone()
        self.program.call_it(tensor, at)
        old = known.get(path)
        if old is None or old.dtype != values.dtype or not old.equal(values):
            known[path], source = values, frozen(values)
            self.program.do(lambda: f"{at}.data = {source()}")
        if tensor.requires_grad and not (isinstance(tensor, nn.Parameter) and self.learns(path)):
            self.program.do(f"{at}.requires_grad_()".__str__)

    def learns(self, path: str) -> bool:
        return any(name == path and p.requires_grad for name, p in self.fresh.named_parameters())

    def holds(self, module: nn.Module, dtype: str) -> bool:
        return {p.dtype for p in module.parameters()} == {
            p.dtype for p in self.subject.copies[dtype].parameters()
        }

    def measures_noise(self, module: nn.Module) -> bool:
        """A decoder's jittered copies only size a bound, which the script states as a number."""
        if self.subject.kind != "decoder":
            return False
        pairs = zip(module.parameters(), self.subject.module.parameters(), strict=True)
        return not all(ours.equal(theirs.to(ours.dtype)) for ours, theirs in pairs)

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """The tensors that the audit writes. A decoder's come from a seed instead."""
        if self.subject.kind == "siglip":
            slots = (slot for slot in self.subject.slots.values() if slot.owned and not slot.number)
            return {slot.name: getattr(*slot.holder(module)) for slot in slots}
        return dict(module.named_parameters()) if self.subject.kind == "mha" else {}

    def numbers(self, module: nn.Module) -> dict[str, Any]:
        """The attributes that the audit may set: dropout rates, and a loss's scalars and chunk size."""
        kinds = (float, int, type(None)) if self.subject.kind == "siglip" else (float,)
        parts = module.named_modules()
        held = {f"{at}.{key}".lstrip("."): value for at, part in parts for key, value in vars(part).items()}
        return {path: value for path, value in held.items() if type(value) in kinds}


def place(name: str, path: str) -> str:
    for part in path.split("."):
        name = f"{name}.{part}" if part.isidentifier() else f"getattr({name}, {part!r})"
    return name
