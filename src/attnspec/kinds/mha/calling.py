"""A module as something to call: a scene in, tokens out, on whichever execution path."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.compare import Bounded
from attnspec.core.errors import AuditError, Misshapen
from attnspec.core.options import Options
from attnspec.core.precision import CONVENTIONS
from attnspec.core.subject import C
from attnspec.core.torch_private import tree_map_only
from attnspec.core.trial import subject_code
from attnspec.infer.rotary.declared import users_base
from attnspec.inside import inspected
from attnspec.inside.arguments import by_name
from attnspec.inside.copies import copy_of
from attnspec.inside.modules import evaluating_copy
from attnspec.inside.noise import Jitter
from attnspec.inside.weights import enliven, weights_of
from attnspec.kinds.attention.inputs import Inputs, Window
from attnspec.kinds.attention.oracle import visibility
from attnspec.kinds.mha.calls import Caller
from attnspec.kinds.mha.cases import LENGTHS, SWITCHES, WAYS_TO_FEED, MhaCase, Scene
from attnspec.kinds.mha.declared import declarations, declared, layers_in, without_dropout
from attnspec.kinds.mha.kept import may_be_keys
from attnspec.kinds.mha.oracle import Design
from attnspec.kinds.mha.storage import flattened, lazy_widths, matrices_of, write


@dataclass(frozen=True, kw_only=True)
class Path:
    """A way to run a module that must not change its answer."""

    grad: bool = False
    training: bool = False
    other_weights: bool = False  # return the attention weights if by default it does not, and the reverse
    backends: tuple[SDPBackend, ...] = (SDPBackend.MATH,)


PLAIN = Path()


class CalledModule(inspected.Inspected):
    kind: ClassVar[str] = "mha"
    choices: ClassVar = {
        "layout": ("batch_first", "sequence_first", "unbatched", "channels_first"),
        "causality": ("optional", "never", "always"),
        "context": ("keys", "memory"),
        "mask": ("keep", "block", "additive"),
        "padding": ("keep", "block", "additive"),
        "window_edge": ("exclusive", "inclusive", "halved", "by_mask"),
        "output_projection": ("as_declared", "unused"),
        **inspected.CHOICES,
        "float32_products": CONVENTIONS["float32_products"],
    }
    rare: ClassVar = {
        ("layout", "sequence_first"): "Its tokens mix along the first axis, and nothing declares that. "
        "Given (batch, length, width), it attends across the batch."
    }
    declarable = ("width", "window", *inspected.SETTINGS)
    features = (
        *("causal", "non_causal", "self", "context", "other_length"),
        *("mask", "sample_mask", "bias", "padding", "lengths", "cache", *WAYS_TO_FEED, *SWITCHES),
    )
    implies: ClassVar = dict.fromkeys(WAYS_TO_FEED, ("cache",))

    def __init__(self, module: Any, options: Options) -> None:
        super().__init__(module, options)
        if not (matrices_of(self.module) or lazy_widths(self.module)):
            raise AuditError("The module holds no projection. Audit it with --as attention.")
        self.given = module
        self.caller = Caller.of(self.module, self)
        self.fill_unset()
        # Gains become 1, or 0 where the module adds the 1 itself, and biases become 0.
        own = weights_of(self.module).values()
        self.neutral = flattened([p.float().mean().round().clamp(0, 1).expand_as(p) for p in own])
        enliven(self.module, MhaCase(seed=options.seed))
        self.values = flattened([p.float() for p in own])  # of all its parameters
        self.loaded: dict[str, Tensor] = {}  # the values that each copy holds
        self.trainees: dict[str, nn.Module] = {}
        self.idle: list[str] = []  # matrices that never affect the output
        self.layers = layers_in(self.module)
        # A window that only some layers declare does not bound what a token sees.
        windows, attentions = (len(list(declarations(self.module, name))) for name in ("window", "heads"))
        in_each = windows >= min(attentions, self.layers)
        self.declared_window = self.declared("window") if in_each else self.declared_size("window")

    @cached_property
    def bound_example(self) -> tuple[dict[str, Any], list[str]]:
        return by_name(self.options.example, self.module)

    @property
    def example(self) -> dict[str, Any]:
        """The arguments of its example, by name."""
        return self.bound_example[0]

    @property
    def kept_values(self) -> list[Any]:
        kept = self.caller.spelling.kept
        return [value for _, value in kept.values(self.example)] if kept.names else []

    @property
    def is_pooled(self) -> bool:
        """Its output has no row for each token, and the laws see it as one query's."""
        return self.caller.spelling.shape.output == "pooled"

    @property
    def window_size(self) -> int | None:
        """Of a window that slides along a sequence."""
        shape = self.caller.spelling.shape
        is_a_square = shape.rank > 1 or shape.patterned or shape.is_one_window or self.is_pooled
        return None if is_a_square else self.declared_window

    def declared(self, name: str) -> Any:
        if name in ("heads", "window"):
            return self.declared_size(name) or declared(self.module, name)
        if name == "scale":
            return self.declared_scale()  # `Scales` weighs the module's own word
        return (users_base(self.options.settings) if name == "rotary_base" else None) or declared(
            self.module, name
        )

    def adapt(self, case: C) -> C:
        if self.caller.padding_role == "lengths" and getattr(case, "padding", None):
            case = case.but(padding="right")
        case = super().adapt(case)
        if getattr(case, "context", None) and not self.limits.allow("other_length"):
            case = case.but(context=case.size("length"))
        return case

    def at_length(self, case: C, length: int) -> C:
        return self.adapt(case.but(length=length))  # a second sequence may have to follow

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
        width, *others = self.caller.spelling.widths
        x = case.normal("x", case.batch, case.length, width)
        lengths = [case.context] if case.context else []
        sources = [
            case.normal(f"source {n}", case.batch, s, w) for s in lengths for n, w in enumerate(others)
        ]
        scene = Scene(x=x, sources=tuple(sources), causal=case.causal)
        if case.positions:
            scene = scene.but(positions=case.skipping(self.limits.sizes.get("length", LENGTHS)[-1]))
        return scene.but(**case.masks(sources[0].shape[1] if self.crosses(scene) else case.length))

    def visible(self, scene: Scene) -> Tensor:
        """(B, L, S): the keys that each query may see."""
        q, k = scene.x[:, None], (scene.sources[0] if self.crosses(scene) else scene.x)[:, None]
        q = q[:, :, :1] if self.is_pooled else q
        inputs = Inputs(q=q, k=k, v=k, mask=scene.mask, padding=scene.padding, causal=scene.causal)
        return visibility(inputs.but(window=self.window), Design(heads=1, kv_heads=1).conventions)[:, 0]

    def reachable(self, scene: Scene) -> Tensor:
        """(B, L, S): the keys that may affect each output, through as many layers as it could have."""
        step = reached = self.visible(scene)
        if self.crosses(scene) or self.is_pooled:
            return reached
        reached = step = step | torch.eye(step.shape[-1], dtype=torch.bool)
        for _ in range(self.layers - 1):
            reached = (reached.float() @ step.float()) > 0
        return reached

    def real(self, scene: Scene) -> Tensor:
        """(B, L, 1): the outputs that are judged. Those at padding, and those with no key, are free."""
        if not self.may_hide(scene):
            return torch.ones(len(scene.x), 1 if self.is_pooled else scene.x.shape[1], 1, dtype=torch.bool)
        rows, are_keys = self.visible(scene).any(-1), not (self.crosses(scene) or self.is_pooled)
        return (rows & scene.padding if scene.padding is not None and are_keys else rows)[..., None]

    def may_hide(self, scene: Scene) -> bool:
        """If not, nothing of size L by S need be made, which on a large grid would cost more than a call."""
        return bool(scene.causal or self.window or scene.mask is not None or scene.padding is not None)

    def folded(self, scene: Scene) -> Scene:
        """The same scene, with whatever the module takes only through its mask folded into that."""
        always = self.conventions["causality"] == "always"
        shares = self.caller.padding_role == "mask" and "sample_mask" in self.caller.spelling.shapes
        if shares and scene.padding is not None:
            return scene.but(mask=self.visible(scene)[:, None], padding=None)
        # A full mask may stand in for the module's own rule, so it repeats that rule.
        if not (always or (scene.causal and self.caller.spelling.causal_is_hint)):
            return scene
        rule = self.visible(scene.but(mask=None, padding=None))[:1, None]
        if scene.bias is not None:
            return scene.but(bias=scene.bias.masked_fill(~rule, -torch.inf))
        if scene.mask is not None:
            return scene.but(mask=scene.mask & rule)
        return scene if always else scene.but(mask=rule)

    def start_afresh(self) -> None:
        """Forget whatever calls have left in the copies."""
        self.module = evaluating_copy(self.given, self.options.device)
        self.copies, self.loaded, self.trainees = {self.own_dtype: self.module}, {}, {}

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

    def results(self, case: MhaCase, scene: Scene, values: Tensor | None, path: Path) -> list[Tensor]:
        """Every tensor that it returns, with these values in the parameters."""
        module = self.holding(case.dtype, self.values if values is None else values, path.training)
        folded = self.folded(scene)
        if self.caller.spelling.causal_is_hint and (scene.mask is not None or scene.bias is not None):
            folded = folded.but(causal=False)  # the mask is no longer the triangle
        return tensors_in(self.returned(module, case, folded, path))

    def returned(
        self,
        module: nn.Module,
        case: MhaCase,
        scene: Scene,
        path: Path = PLAIN,
        caching: Mapping[str, Any] | None = None,
    ) -> Any:
        """One call of a copy, on a folded scene. `caching` are further arguments, passed as they are."""
        caller = self.caller
        example = self.example if caller.spelling.kept.names else {}
        with torch.set_grad_enabled(path.grad), sdpa_kernel(list(path.backends)):
            own = scene.map(lambda tokens: tokens.to(self.options.device, copy=True))
            arguments = caller.arguments(own, self.conventions, None if caching else case.seed, example)
            arguments = tree_map_only(Tensor, lambda tensor: tensor.to(self.options.device), arguments)
            arguments |= caching or {}
            if path.other_weights:
                flag = caller.roles["weights"]
                arguments[flag] = caller.defaults[flag] is not True
            keywords = {name: value for name, value in arguments.items() if name not in caller.by_position}
            positional = tuple(arguments[name] for name in caller.by_position)
            with subject_code(arguments):
                return self.run(module, positional, keywords, stateful=caching is not None)

    def __call__(
        self, case: MhaCase, scene: Scene, values: Tensor | None = None, path: Path = PLAIN
    ) -> Tensor:
        """The output, (B, L, ·), or (B, 1, ·) if it is pooled."""
        return self.output_among(self.results(case, scene, values, path), scene, path)

    def output_among(self, results: list[Tensor], scene: Scene, path: Path = PLAIN) -> Tensor:
        layout, (batch, length, _) = self.conventions["layout"], scene.x.shape
        for result in results:
            with torch.set_grad_enabled(path.grad):
                if (
                    output := self.caller.spelling.shape.tokens_in(result, layout, batch, length)
                ) is not None:
                    return output.cpu()
        if self.is_pooled:
            raise Misshapen(f"given a batch of {batch}, it returned no output for each sample")
        rows = {"unbatched": (length,), "sequence_first": (length, batch)}.get(layout, (batch, length))
        raise Misshapen(f"given {' by '.join(map(str, rows))} tokens, it returned no output for each")

    def streams(self, case: MhaCase, scene: Scene, values: Tensor | None = None) -> Tensor:
        """The output as one vector. Joint attention also returns its second sequence, which is included."""
        if not (scene.sources or any(map(may_be_keys, self.kept_values))) or self.crosses(scene):
            return self(case, scene, values).flatten()
        return torch.cat([result.cpu().flatten() for result in self.results(case, scene, values, PLAIN)])

    def attention_weights(self, case: MhaCase, scene: Scene, values: Tensor | None = None) -> Tensor:
        """(B, heads, L, S), with one head if they are averaged. Of several, the first after the output."""
        caller, (batch, queries, keys) = self.caller, self.visible(scene).shape
        path = Path(other_weights=caller.defaults[caller.roles["weights"]] is not True)
        results = self.results(case, scene, values, path)
        for tensor in results if caller.spelling.weights_alone else results[1:]:
            if tensor.shape[-2:] == (queries, keys) and tensor.numel() % (batch * queries * keys) == 0:
                return tensor.cpu().reshape(batch, -1, queries, keys)
        raise Misshapen("asked for its weights, it returned none of shape (..., queries, keys)")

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
        scene, path = self.scene(case), Path(grad=True, training=case.training)
        output = self(case, scene, path=path)
        if case.backward:
            self.gradients(case, scene, torch.ones_like(output), None, Path(grad=True))
        if case.weights:
            self.attention_weights(case, scene)

    def within_noise(
        self,
        run: Callable[[Scene], dict[str, Tensor]],
        case: MhaCase,
        scene: Scene,
        judged: Tensor | None = None,
    ) -> dict[str, Bounded]:
        """What `run` gives, bounded by how far it moves when the tokens err as much as rounding could."""
        terms = max(size for tokens in scene.tokens.values() for size in tokens.shape)
        jitter = Jitter(self.precision(case.torch_dtype), terms, case.generator("jitter"))
        moved = scene.map(lambda tokens: tokens + jitter.of(tokens))
        return jitter.around(run(scene), run(moved), torch.tensor(True) if judged is None else judged)
