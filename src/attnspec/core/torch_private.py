"""Every private name of torch that attnspec uses. When a release moves one, only this file changes."""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as unrecorded
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

__all__ = ["Operator", "unrecorded"]


def loaded_dynamo() -> ModuleType | None:
    """The compiler behind `torch.compile`, if something has already paid for its import."""
    return sys.modules.get("torch._dynamo")


def schema_of(function: object) -> torch.FunctionSchema | None:
    """The declared arguments of an operator or of TorchScript. Of overloads, the default or the first."""
    if isinstance(function, CustomOpDef):
        function = function._opoverload
    if isinstance(function, torch._ops.OpOverloadPacket):
        overloads = function.overloads()  # type: ignore[no-untyped-call]
        function = getattr(function, "default" if "default" in overloads else overloads[0])
    if isinstance(function, torch._ops.OpOverload):
        return function._schema
    return function.schema if isinstance(function, torch.ScriptFunction | torch.ScriptMethod) else None  # type: ignore[return-value]


def recompile_limits(dynamo: ModuleType) -> tuple[str, str]:
    """The settings that say how often a function is compiled before it runs eagerly. 2.7 renamed them."""
    name = "recompile_limit" if hasattr(dynamo.config, "recompile_limit") else "cache_size_limit"
    return name, f"accumulated_{name}"


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def replace_children(shallow_copy: nn.Module, children: Mapping[str, nn.Module]) -> None:
    """A shallow copy shares its table of children, so setting an attribute would change the original too."""
    shallow_copy._modules = {**shallow_copy._modules, **children}


class Dispatching(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Inside this, `dispatch` gets every operator, below autograd."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import the compiler, which takes as long as torch itself

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def flex_in_pieces(*args: Any, **kwargs: Any) -> Any:
    """What torch itself runs for a `flex_attention` that is not compiled."""
    from torch._higher_order_ops.flex_attention import sdpa_dense

    return sdpa_dense(*args, **kwargs)
