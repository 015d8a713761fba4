"""Reaches the loss inside a two-tower model of transformers, such as `SiglipModel`."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from attnspec.core.torch_private import replace_children
from attnspec.infer.signatures import parameters_of

TOWERS = ("vision_model", "text_model")
PROJECTIONS = ("visual_projection", "text_projection")  # the last layer of each, where it lies outside


def has_towers(thing: Any) -> bool:
    """CLIP's models are built alike, so that their loss can be told for what it is."""
    return (
        isinstance(thing, nn.Module)
        and dict(thing.named_children()).keys() >= set(TOWERS)
        and parameters_of(thing).keys() >= {"input_ids", "pixel_values", "return_loss"}
        and any(weight.numel() == 1 for weight in thing.parameters(recurse=False))
    )


@dataclass
class Pooled:
    last_hidden_state: None
    pooler_output: Tensor


class PassThrough(nn.Module):
    """A tower whose embedding of its input is the input."""

    def forward(self, input_ids: Any = None, pixel_values: Any = None, **_: Any) -> Pooled:
        return Pooled(None, pixel_values if input_ids is None else input_ids)


class WithoutTowers(nn.Module):
    """The model's own forward pass, from the embeddings on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.copy(model)  # shallow: the towers' weights are never copied
        stand_ins: dict[str, nn.Module] = {name: PassThrough() for name in TOWERS}
        stand_ins |= {name: nn.Identity() for name in PROJECTIONS if hasattr(model, name)}
        replace_children(self.model, stand_ins)

    def forward(self, x: Tensor, y: Tensor) -> Any:
        return self.model(pixel_values=x, input_ids=y, return_loss=True)
