"""Every private name of torch that attnspec uses. When a release moves one, only this file changes."""

import sys
from collections.abc import Mapping
from types import ModuleType

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def loaded_dynamo() -> ModuleType | None:
    """The compiler behind `torch.compile`, if something has already paid for its import."""
    return sys.modules.get("torch._dynamo")


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def replace_children(shallow_copy: nn.Module, children: Mapping[str, nn.Module]) -> None:
    """A shallow copy shares its table of children, so setting an attribute would change the original too."""
    shallow_copy._modules = {**shallow_copy._modules, **children}
