"""What names say about how to call a model and read its result. They say nothing of whether it is right."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.compare import as_float64
from attnspec.core.errors import Misshapen
from attnspec.infer.declarations import declarations
from attnspec.infer.vocabulary import names

FORBIDDEN = torch.finfo(torch.float16).min  # a logit at or below this stands for -inf
TOKENS = names("tokens")
ROLES = {
    "targets": names("targets"),
    "real": names("token_mask", "padding", "block_padding"),
    **{role: names(role) for role in ("positions", "documents", "cache", "use_cache", "start")},
}


def declared(module: nn.Module, *concepts: str) -> Iterator[Any]:
    return (declaration.value for declaration in declarations(module, names(*concepts)))


def table_sizes(module: nn.Module) -> list[int]:
    return [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]


def comparable(logits: Tensor) -> Tensor:
    """Some models forbid a token with a logit of -inf, and two of those agree."""
    return as_float64(logits).clamp(min=FORBIDDEN)


@dataclass(frozen=True)
class Result:
    """Whatever a model returned: a tensor, a tuple in any order, a mapping or a record."""

    returned: Any
    kept: tuple[Any, ...] = ()  # what it left in attributes that are named as a loss

    def parts(self, *names: str) -> list[Any]:
        """Its parts, with those that go by `names` first."""
        named = self.returned._asdict() if hasattr(self.returned, "_asdict") else self.returned
        if isinstance(named, Tensor):
            return [named]
        if isinstance(named, tuple | list):
            return list(named)
        named = named if isinstance(named, Mapping) else getattr(named, "__dict__", {})
        return [named[name] for name in sorted(named, key=lambda name: name not in names)]

    def logits(self, batch: int, length: int, *, or_last: bool = False) -> Tensor:
        tensors = [part for part in self.parts("logits") if isinstance(part, Tensor)]
        for shape in [(batch, length), *([(batch, 1), (batch,)] if or_last else [(batch * length,)])]:
            for tensor in tensors:
                if tensor.shape[:-1] == shape:
                    return tensor.reshape(batch, -1, tensor.shape[-1])
        raise Misshapen(f"it returned no logits of shape [{batch}, {length}, V]")

    def loss(self) -> Tensor | None:
        parts = [*self.parts("loss"), *self.kept]
        scalars = (part for part in parts if isinstance(part, Tensor) and part.numel() == 1)
        return next((scalar.reshape(()) for scalar in scalars), None)

    def cache(self) -> Any:
        """The last part that is neither the logits nor a loss, unless one is named as a cache."""
        for name in ROLES["cache"] if not isinstance(self.returned, Tensor) else ():
            is_mapping = isinstance(self.returned, Mapping)
            found = self.returned.get(name) if is_mapping else getattr(self.returned, name, None)
            if found is not None:
                return found
        parts = [p for p in self.parts() if p is not None and not (isinstance(p, Tensor) and p.ndim == 0)]
        return parts[-1] if len(parts) > 1 else None


def holds_tensors(cache: Any) -> bool:
    return bool(tensors_in(getattr(cache, "__dict__", cache)))
