"""A module as the laws see it: a scene in, tokens out, on whichever execution path."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.compare import Bounded, as_float64
from attnspec.core.errors import AuditError, Misshapen, Undecided, assume
from attnspec.core.options import Options
from attnspec.core.precision import CONVENTIONS
from attnspec.core.subject import C
from attnspec.core.torch_private import tree_map_only
from attnspec.core.trial import subject_code
from attnspec.inside.copies import copy_of
from attnspec.inside.modules import ModuleSubject
from attnspec.inside.weights import weights_of
from attnspec.kinds.attention.inputs import Inputs, Window
from attnspec.kinds.attention.oracle import visibility
from attnspec.kinds.mha.calls import Caller, to_batch_first
from attnspec.kinds.mha.cases import MhaCase, Scene
from attnspec.kinds.mha.declared import declarations, declared, layers_in, without_dropout
from attnspec.kinds.mha.oracle import Design
from attnspec.kinds.mha.storage import flattened, is_matrix, lazy_widths, matrices_of, write

if TYPE_CHECKING:
    from attnspec.kinds.mha.formula import Formula

STORED_ROUNDINGS = 8  # between a token and the output of one attention layer


@dataclass(frozen=True, kw_only=True)
class Path:
    """A way to run a module that must not change its answer."""

    grad: bool = False
    training: bool = False
    other_weights: bool = False  # return the attention weights if by default it does not, and the reverse
    backends: tuple[SDPBackend, ...] = (SDPBackend.MATH,)


PLAIN = Path()


class MultiHead(ModuleSubject):
    kind: ClassVar[str] = "mha"
    choices: ClassVar = {
        "layout": ("batch_first", "sequence_first", "unbatched"),
        "causality": ("optional", "never", "always"),
        "context": ("keys", "memory"),
        "mask": ("keep", "block", "additive"),
        "padding": ("keep", "block", "additive"),
        "window_edge": ("exclusive", "inclusive", "halved", "by_mask"),
        "grouping": ("blocks", "cycle"),
        "float32_products": CONVENTIONS["float32_products"],
    }
    declarable = ("width", "heads", "window", "scale", "rotary_base")
    features = ("causal", "non_causal", "self", "context", "mask", "sample_mask", "bias", "padding")

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        if not (matrices_of(self.module) or lazy_widths(self.module)):
            raise AuditError("The module holds no projection. Audit it with --as attention.")
        self.caller = Caller.of(self.module, self)
        self.fill_unset()
        self.values = enlivened(self.module, MhaCase(seed=options.seed))  # of all its parameters
        self.loaded: dict[str, Tensor] = {}  # the values that each copy holds
        self.trainees: dict[str, nn.Module] = {}
        self.formula: Formula | None = None  # of the module, or else of the attention inside it
        self.path = ""  # in the block of which it is a part
        self.unexplained = ""  # why there is none
        self.idle: list[str] = []  # matrices that never affect the output
        self.layers = layers_in(self.module)
        # A window that only some layers declare does not bound what a token sees.
        windows, attentions = (len(list(declarations(self.module, name))) for name in ("window", "heads"))
        in_each = windows >= min(attentions, self.layers)
        self.window_size = self.declared("window") if in_each else self.declared_size("window")

    def part(self, path: str) -> "MultiHead":
        """One of its parts as a subject. The block's conventions say nothing about how that is called."""
        kept = {name: value for name, value in self.options.settings.items() if name in self.declarable}
        part = MultiHead(self.module.get_submodule(path), replace(self.options, settings=kept, require=()))
        part.path = path
        return part

    def form(self) -> object:
        from attnspec.kinds.mha.transport import form_of

        return form_of(self)

    def take_form(self, form: Any) -> None:
        form.give_to(self)

    def declared(self, name: str) -> Any:
        if name in ("heads", "window"):
            return self.declared_size(name) or declared(self.module, name)
        if (text := self.options.settings.get(name)) is None:
            return declared(self.module, name)
        try:
            if 0 < float(text) < torch.inf:
                return float(text)
        except ValueError:
            pass
        raise AuditError(f"{name} must be a positive number, not {text!r}.")

    def explained(self, case: MhaCase) -> tuple["Formula", MhaCase]:
        """The known architecture, and the nearest case that its module takes."""
        if self.formula is None:
            raise Undecided(self.unexplained)
        case = self.formula.subject.adapt(case)
        assume(self.formula.subject.takes(case))
        return self.formula, case

    def adapt(self, case: C) -> C:
        if self.caller.padding_role == "lengths" and getattr(case, "padding", None):
            case = case.but(padding="right")
        return super().adapt(case)

    @property
    def window(self) -> Window | None:
        if not (size := self.window_size):
            return None
        reach = {"exclusive": size - 1, "inclusive": size, "halved": size // 2}
        edge = self.conventions["window_edge"]
        return (reach[edge], reach[edge]) if edge in reach else None

    def crosses(self, scene: Scene) -> bool:
        """Whether the keys come from a second sequence."""
        return bool(scene.sources) and self.conventions["context"] == "keys"

    def scene(self, case: MhaCase) -> Scene:
        width, *others = self.caller.widths
        x = case.normal("x", case.batch, case.length, width)
        lengths = [case.context] if case.context else []
        sources = [
            case.normal(f"source {n}", case.batch, s, w) for s in lengths for n, w in enumerate(others)
        ]
        scene = Scene(x=x, sources=tuple(sources), causal=case.causal)
        return scene.but(**case.masks(sources[0].shape[1] if self.crosses(scene) else case.length))

    def visible(self, scene: Scene) -> Tensor:
        """(B, L, S): the keys that each query may see."""
        q, k = scene.x[:, None], (scene.sources[0] if self.crosses(scene) else scene.x)[:, None]
        inputs = Inputs(q=q, k=k, v=k, mask=scene.mask, padding=scene.padding, causal=scene.causal)
        return visibility(inputs.but(window=self.window), Design(heads=1, kv_heads=1).conventions)[:, 0]

    def reachable(self, scene: Scene) -> Tensor:
        """(B, L, S): the keys that may affect each output, through as many layers as it could have."""
        step = reached = self.visible(scene)
        if self.crosses(scene):
            return reached
        reached = step = step | torch.eye(step.shape[-1], dtype=torch.bool)
        for _ in range(0 if self.formula and self.formula.subject is self else self.layers - 1):
            reached = (reached.float() @ step.float()) > 0
        return reached

    def real(self, scene: Scene) -> Tensor:
        """(B, L, 1): the outputs that are judged. Those at padding, and those with no key, are free."""
        rows = self.visible(scene).any(-1)
        return (rows if scene.padding is None or self.crosses(scene) else rows & scene.padding)[..., None]

    def folded(self, scene: Scene) -> Scene:
        """The same scene, with whatever the module takes only through its mask folded into that."""
        always = self.conventions["causality"] == "always"
        shares = self.caller.padding_role == "mask" and "sample_mask" in self.caller.shapes
        if shares and scene.padding is not None:
            return scene.but(mask=self.visible(scene)[:, None], padding=None)
        # A full mask may stand in for the module's own rule, so it repeats that rule.
        if not (always or (scene.causal and self.caller.causal_is_hint)):
            return scene
        rule = self.visible(scene.but(mask=None, padding=None))[:1, None]
        if scene.bias is not None:
            return scene.but(bias=scene.bias.masked_fill(~rule, -torch.inf))
        if scene.mask is not None:
            return scene.but(mask=scene.mask & rule)
        return scene if always else scene.but(mask=rule)

    def holding(self, dtype: str, values: Tensor, training: bool) -> nn.Module:
        module = self.copy_in(dtype)
        if training:
            if dtype not in self.trainees:
                self.trainees[dtype] = without_dropout(copy_of(module)).train()
            write(module := self.trainees[dtype], values)
        elif self.loaded.get(dtype) is not values:
            write(module, values)
            for weight in weights_of(module).values():
                weight.requires_grad_()
            self.loaded[dtype] = values
        return module

    def __call__(
        self, case: MhaCase, scene: Scene, values: Tensor | None = None, path: Path = PLAIN
    ) -> Tensor:
        """The output, (B, L, ·), with these values in the parameters."""
        module = self.holding(case.dtype, self.values if values is None else values, path.training)
        layout, caller = self.conventions["layout"], self.caller
        with torch.set_grad_enabled(path.grad), sdpa_kernel(list(path.backends)):
            own = self.folded(scene).map(lambda tokens: tokens.to(self.options.device, copy=True))
            arguments = caller.arguments(own, self.conventions, case.seed)
            arguments = tree_map_only(Tensor, lambda tensor: tensor.to(self.options.device), arguments)
            if path.other_weights:
                flag = caller.roles["weights"]
                arguments[flag] = caller.defaults[flag] is not True
            if caller.causal_is_hint and (scene.mask is not None or scene.bias is not None):
                arguments[caller.roles["causal"]] = False  # the mask is no longer the triangle
            first = next(iter(arguments))
            with subject_code(arguments):
                result = self.run(
                    module, (arguments[first],), {n: a for n, a in arguments.items() if n != first}
                )
            shape = arguments[caller.roles["x"]].shape
            outputs = [tensor for tensor in tensors_in(result) if tensor.shape[:-1] == shape[:-1]]
            if not outputs:
                raise Misshapen(f"given tokens of shape {list(shape)}, it returned no output for each")
            return to_batch_first(outputs[0], layout).cpu()

    def gradients(
        self, case: MhaCase, scene: Scene, upstream: Tensor, values: Tensor | None, path: Path
    ) -> dict[str, Tensor]:
        """Of each sequence of tokens, and of all the "parameters" as one vector."""
        scene = scene.map(lambda tokens: tokens.clone().requires_grad_())
        output = self(case, scene, values, path)
        parameters = {f".{name}": p for name, p in weights_of(self.copy_in(case.dtype)).items()}
        with sdpa_kernel(list(path.backends)):  # a checkpoint runs its forward pass again
            found = Returned([output], scene.tokens | parameters).gradients({0: upstream.to(output.dtype)})
        return {"parameters": flattened([found.pop(name) for name in parameters])} | found

    def settled(self, case: MhaCase, scene: Scene, path: Path = PLAIN) -> Bounded:
        """The module's own output, and how far another right run may lie from it."""
        run = self.within_noise(
            lambda scene: {"output": self(case, scene, path=path)}, case, scene, self.real(scene)
        )
        return run["output"]

    def rounding(self, case: MhaCase, scene: Scene, output: Tensor) -> Bounded:
        """The part of the noise that needs no second run, which a random module would inflate."""
        return self.within_noise(lambda _: {"output": output}, case, scene, self.real(scene))["output"]

    def exercise(self, case: MhaCase) -> None:
        self(case, self.scene(case), path=Path(grad=True))

    def within_noise(
        self,
        run: Callable[[Scene], dict[str, Tensor]],
        case: MhaCase,
        scene: Scene,
        judged: Tensor | None = None,
    ) -> dict[str, Bounded]:
        """What `run` gives, bounded by how far it moves when the tokens err as much as rounding could."""
        p, sizes = self.precision(case.torch_dtype), [max(tokens.shape) for tokens in scene.tokens.values()]
        error = STORED_ROUNDINGS * p.u + (max(sizes) + case.length) * p.u_sum
        where = torch.tensor(True) if judged is None else judged
        nudged = scene.map(lambda x: x * (1 + error * case.normal("nudge", *x.shape).sign().to(x.dtype)))
        exact, moved = ({name: as_float64(t) for name, t in run(s).items()} for s in (scene, nudged))
        noise = max(largest(moved[name] - t, where) + error * largest(t, where) for name, t in exact.items())
        return {
            name: Bounded(t, torch.full_like(t, 2 * noise + p.tiny)).only(where) for name, t in exact.items()
        }


def largest(tensor: Tensor, where: Tensor) -> float:
    return float(tensor.where(where & tensor.isfinite(), 0).abs().max())


def enlivened(module: nn.Module, case: MhaCase) -> Tensor:
    """Values that let every part show: trained or initial weights can leave attention uniform, or unused."""
    values = []
    for name, parameter in weights_of(module).items():
        noise = case.normal(name, *parameter.shape)
        if is_matrix(parameter):
            values.append(noise / max(parameter.shape[1:]) ** 0.5)
        else:
            values.append(parameter.detach().cpu().float() + noise / 8)
    return flattened(values)
