"""What a module's names say about how it mixes its tokens."""

from torch import nn

from attnspec.core.reasons import Reason, by_declaration
from attnspec.infer.declarations import declarations, name_of
from attnspec.infer.vocabulary import has_word, names, words_of


def is_named_attention(module: nn.Module) -> bool:
    return has_word(name_of(module), "attention_word")


def is_an_attention_layer(module: nn.Module) -> bool:
    """By its name, which unlike `AttentionOutput` ends in that word."""
    return not set(words_of(name_of(module))[-1:]).isdisjoint(names("attention_word"))


def other_architecture(module: nn.Module) -> Reason | None:
    """If it says that it mixes tokens by something other than softmax attention."""
    name = name_of(module)
    if has_word(name, "other_mixer_word") or (
        is_named_attention(module) and has_word(name, "other_attention_word")
    ):
        return by_declaration(f"its name {name}")
    own = (name for name, _ in module.named_parameters(recurse=False) if name in names("state_space_weight"))
    if weight := next(own, None):
        return by_declaration(f"its parameter {weight}")
    config = vars(module).get("config")
    if not has_word(
        str(getattr(config, "model_type", vars(module).get("model_type", ""))), "other_mixer_word"
    ):
        return None
    if any(has_word(name_of(part), "heads_word") for part in module.modules()):
        return None  # a hybrid model gives one config to layers of both sorts
    return next((one.reason for one in declarations(module, names("model_type"), (str,))), None)
