"""A module of an installed library, with an ordinary call of it."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Call = tuple[object, ...] | dict[str, object]
DISTRIBUTIONS = {
    "open_clip": "open_clip_torch",
    "vit_pytorch": "vit-pytorch",
    "x_transformers": "x-transformers",
}
# No two of these are equal, or a mutant that confuses two axes would run here and nowhere else.
BATCH, LENGTH, HEADS, HEAD_WIDTH = 3, 13, 4, 16
WIDTH, VOCABULARY = HEADS * HEAD_WIDTH, 97


def seeded(make: Callable[[], object]) -> object:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


@dataclass(frozen=True)
class Subject:
    name: str
    package: str
    make: Callable[[], nn.Module]
    make_call: Callable[[], Call]
    needs_example: bool = False

    @property
    def distribution(self) -> str:
        return DISTRIBUTIONS.get(self.package, self.package)

    def build(self) -> nn.Module:
        """A fresh module, with the weights that its library gives it."""
        return seeded(self.make).eval()

    @property
    def call(self) -> Call:
        return seeded(self.make_call)

    @property
    def example(self) -> Call | None:
        """What the auditor is told of the call."""
        return self.call if self.needs_example else None


def tokens(length: int = LENGTH, width: int = WIDTH) -> Tensor:
    return torch.randn(BATCH, length, width)


def imported(path: str) -> Callable[..., object]:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def layer(name: str, path: str, example: Callable[[], Call] | None = None, **arguments: object) -> Subject:
    """An attention module. Without an example, it takes a batch of sequences."""
    package = path.partition(":")[0].partition(".")[0]
    call = example or (lambda: (tokens(),))
    return Subject(name, package, lambda: imported(path)(**arguments), call, example is not None)


def language_model(architecture: str, **settings: object) -> Subject:
    """A whole causal model of transformers, with two layers and eager attention."""

    def make() -> nn.Module:
        sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
        words = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        chosen = copy.deepcopy(sizes | words | settings)  # a config writes into the dicts that it is given
        config = imported("transformers:AutoConfig").for_model(architecture, **chosen)
        return imported("transformers:AutoModelForCausalLM").from_config(config, attn_implementation="eager")

    return Subject(
        architecture, "transformers", make, lambda: (torch.randint(3, VOCABULARY, (BATCH, LENGTH)),)
    )
