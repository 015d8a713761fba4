"""Feeds tokens through a module's KV cache in parts, as its parent would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.compare import Bounded
from attnspec.core.torch_private import tree_map_only
from attnspec.infer.vocabulary import names
from attnspec.inside.copies import copy_of
from attnspec.kinds.decoder.signature import Result
from attnspec.kinds.mha.calling import CalledModule
from attnspec.kinds.mha.calls import Feeding, with_axes
from attnspec.kinds.mha.cases import MhaCase, Scene


@dataclass(frozen=True)
class Feeder:
    subject: CalledModule
    feeding: Feeding
    case: MhaCase

    @classmethod
    def of(cls, subject: CalledModule, case: MhaCase) -> "Feeder":
        """In the way that probing found, on no more tokens than the cache holds."""
        spelling = subject.caller.spelling
        assert spelling.feeding
        return cls(
            subject, spelling.feeding, case.but(length=min(case.length, spelling.capacity or case.length))
        )

    def scene(self) -> Scene:
        """The full pass, under the causal rule if the module can follow one."""
        subject, scene = self.subject, self.subject.scene(self.case)
        if self.feeding.rule == "nothing":
            return scene
        if not self.feeding.by_mask or subject.conventions["causality"] == "always":
            return scene.but(causal=True)
        rule = subject.visible(scene.but(causal=True, padding=None))[:, None]
        return scene.but(causal=False, mask=rule[:1] if subject.limits.allow("mask") else rule)

    def part(self, whole: Scene, start: int, end: int) -> Scene:
        subject, rule = self.subject, self.feeding.rule
        if self.feeding.by_mask and whole.mask is None:
            whole = whole.but(mask=subject.visible(whole.but(padding=None))[:1, None])
        whole = subject.folded(whole)
        rows, keys = slice(0 if rule == "square" else start, end), slice(None if rule == "wide" else end)
        return whole.but(
            x=whole.x[:, start:end],
            mask=None if whole.mask is None else whole.mask[..., rows, keys],
            padding=None if whole.padding is None else whole.padding[:, keys],
            causal=whole.causal and not (rule == "first" and start > 0),
            positions=torch.arange(start, end),
        )

    def placing(self, part: Scene, start: int, end: int) -> dict[str, Any]:
        """The arguments that say where a part lies."""
        caller, feeding, steps = self.subject.caller, self.feeding, torch.arange(start, end)
        by_role = caller.tables(part, torch.arange(end)) if feeding.whole_table else {}
        if feeding.positions:
            by_role["positions"] = with_axes(steps, feeding.positions, len(part.x))
        named = {caller.roles[role]: value for role, value in by_role.items() if role in caller.roles}
        named |= {name: steps for name in caller.defaults if name in names("cache_positions")}
        if feeding.start:
            named[feeding.start] = start
        return dict(tree_map_only(Tensor, lambda tensor: tensor.to(self.subject.options.device), named))

    def opened(self) -> tuple[nn.Module, Any]:
        """A copy of its own, so that no state reaches the other laws, and the empty cache."""
        subject, case, opening = self.subject, self.case, self.feeding.opening
        module = copy_of(subject.holding(case.dtype, subject.values, training=False))
        cache = None
        for part in owners(module, opening.name) if opening.way == "method" else [module]:
            cache = opening.open(part, case.batch, case.length, subject.options.device)
            if cache is not None and "cache" not in subject.roles:  # a parent would put it in its place
                for name in (name for name in names("kept_cache") if getattr(part, name, True) is None):
                    setattr(part, name, cache)
        return module, cache

    def steps(self, whole: Scene, edges: list[int]) -> Iterator[tuple[Tensor, Any]]:
        """The output of each part between `edges`, and the cache after it."""
        subject, (module, cache) = self.subject, self.opened()
        for start, end in pairwise(edges):
            part = self.part(whole, start, end)
            caching = self.placing(part, start, end) | dict.fromkeys(switches(subject), True)
            if "cache" in subject.roles:
                caching[subject.roles["cache"]] = cache
            returned = subject.returned(module, self.case, part, caching=caching)
            cache = carried(cache, returned)
            yield subject.output_among(tensors_in(returned), part), cache

    def outputs(self, whole: Scene, edges: list[int]) -> Tensor:
        return torch.cat([output for output, _ in self.steps(whole, edges)], 1)

    def expected(self, whole: Scene, edges: list[int]) -> Bounded:
        if self.feeding.rule != "nothing":
            return self.subject.settled(self.case, whole)
        # With no rule, only the last token of a part is sure to see just the tokens so far.
        is_last = torch.tensor([place + 1 in edges for place in range(edges[-1])])[:, None]

        def passes(scene: Scene) -> dict[str, Tensor]:
            outputs = [
                self.subject(self.case, self.part(scene, 0, end).but(positions=None))[:, start:]
                for start, end in pairwise(edges)
            ]
            return {"output": torch.cat(outputs, 1)}

        judged = self.subject.real(whole) & is_last
        return self.subject.within_noise(passes, self.case, whole, judged)["output"]

    def wrong_tokens(self, edges: list[int]) -> Tensor:
        """(L,): where the cache's outputs are not those of the full pass."""
        whole = self.scene()
        outputs = self.outputs(whole, edges)
        return ~(self.expected(whole, edges).ratios(outputs) <= 1).all(-1).all(0)

    def reaches(self, edges: list[int], source: slice, target: int) -> bool:
        """Whether some tokens affect the output of another."""
        whole = self.scene()
        others = whole.x.clone()
        others[:, source] = self.case.normal("others", *others.shape)[:, source]
        first, second = (self.outputs(scene, edges)[:, target] for scene in (whole, whole.but(x=others)))
        return not first.nan_to_num().equal(second.nan_to_num())

    def remembers(self, edges: list[int]) -> bool:
        """Whether the last part reads those before it, rightly or not."""
        return self.reaches(edges, slice(edges[-2]), -1)


def owners(module: nn.Module, method: str) -> list[nn.Module]:
    """The outermost parts that have a method. A block may leave its cache to the attention in it."""
    if hasattr(type(module), method):
        return [module]
    return [owner for part in module.children() for owner in owners(part, method)]


def switches(subject: CalledModule) -> list[str]:
    """The flags that make it use a cache, or return one."""
    roles = subject.roles
    if "use_cache" in roles:
        return [roles["use_cache"]]
    named = [name for name in subject.caller.defaults if name in names("cache_switch")]
    return [name for name in named if "cache" in roles and name not in roles.because]


def carried(cache: Any, returned: Any) -> Any:
    """The cache for the next call. Attention weights may be returned beside it, or in its place."""
    parts = [part for part in Result(returned).parts()[1:] if part is not None]
    if alike := [part for part in parts if type(part) is type(cache)]:
        return alike[-1]
    if hasattr(cache, "__dict__") or (isinstance(cache, list | dict) and tensors_in(cache)):
        return cache  # it is filled in place
    if records := [part for part in parts if not isinstance(part, Tensor | int | float)]:
        return records[-1]
    if len(parts) == 2 and len(tensors_in(parts)) == 2 and parts[0].shape == parts[1].shape:
        return tuple(parts)
    return parts[-1] if parts else cache
