"""Records what each layer of a module returns, to name the first at which something goes wrong."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in


@contextlib.contextmanager
def recording(module: nn.Module, tokens: torch.Size, *, latest: bool = False) -> Iterator[dict[str, Tensor]]:
    """Each layer's first or `latest` output of shape (*tokens, ·), in the order in which they finish."""
    outputs: dict[str, Tensor] = {}

    def record(name: str, _layer: nn.Module, _given: Any, returned: Any) -> None:
        for output in tensors_in(returned)[:1]:
            if output.shape[:-1] == tokens and output.is_floating_point() and (latest or name not in outputs):
                outputs[name] = output.clone()

    with contextlib.ExitStack() as hooks:
        for name, layer in module.named_modules():
            label = f"{name} ({type(layer).__name__})".lstrip()
            with contextlib.suppress(RuntimeError):  # scripted layers take no hooks
                hooks.enter_context(layer.register_forward_hook(partial(record, label)))
        yield outputs


def blame(layer: str | None) -> str | None:
    return layer and f"The leak first shows in the output of {layer}."
