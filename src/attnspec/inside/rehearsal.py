"""An index out of range ends a GPU's process, so a probe that may hold one meets it on the CPU first."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnspec.core.torch_private import tree_leaves, tree_map_only
from attnspec.inside.copies import copy_of

OUT_OF_RANGE = re.compile(r"out of (range|bounds)|Class values must be")  # torch's words on a CPU
INDEXING = re.compile(
    r"__[gs]etitem__|embedding(_bag)?|cross_entropy|nll_loss|one_hot|gather|take(_along_dim)?"
    r"|index_(select|put|copy|add|fill)_?|scatter(_add|_reduce)?_?"
)


def rehearse(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> None:
    """Raise if an index is out of range. Other errors may only say that it needs the device."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), (args, dict(kwargs)))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            function(*args, **kwargs)
    except Exception as error:
        if OUT_OF_RANGE.search(str(error)):
            raise


class RehearsingIndices(TorchFunctionMode):
    """Rehearses each indexing operation by itself, for a module that runs only on the device."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and INDEXING.fullmatch(getattr(func, "__name__", "")):
            tensors = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            if any(x.dtype in (torch.int32, torch.int64) and not x.is_cpu for x in tensors):
                rehearse(func, args, kwargs)
        return func(*args, **kwargs)


class Rehearsal:
    """Calls a module after its copy on the CPU, which also covers scripted code and kernels of its own."""

    def __init__(self) -> None:
        self.copies: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()

    def call(self, module: nn.Module, args: Any, kwargs: Mapping[str, Any], *, stateful: bool) -> Any:
        """A `stateful` call reads a cache on the device, which no copy can share."""
        if not stateful and module not in self.copies:
            self.copies[module] = copy_of(module).cpu()
        with RehearsingIndices():
            if not stateful:
                rehearse(self.copies[module], args, kwargs)
            return module(*args, **kwargs)
