"""Binds a language model: finds its vocabulary, its context and how it takes targets."""

from typing import Any

import torch
from torch import nn

from attnspec.core.errors import AuditError, Misshapen, Rejected
from attnspec.core.options import Options
from attnspec.core.signatures import parameters_of
from attnspec.core.trial import trial
from attnspec.decoder.cases import DecoderCase
from attnspec.decoder.subject import Decode

TOKENS = ("tokens", "input_ids", "idx", "ids", "token_ids")


def resembles(thing: Any) -> bool:
    if not isinstance(thing, nn.Module):
        return False
    return next(iter(parameters_of(thing)), "") in TOKENS or bool(table_sizes(thing))


def table_sizes(module: nn.Module) -> list[int]:
    return [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]


def bind(thing: Any, options: Options) -> Decode:
    subject = Decode(thing, options)
    anchor = DecoderCase(dtype=subject.dtypes[0])
    enliven(subject.module, anchor.generator("weights"))
    subject.learn_lengths(anchor)
    anchor = subject.adapt(anchor)
    with trial(anchor):
        find_vocabulary(subject, anchor)
        find_targets(subject, subject.adapt(anchor.but(loss=True, batch=2, length=5)))
    return subject


def enliven(module: nn.Module, generator: torch.Generator) -> None:
    """A weight that starts at zero switches its branch off, and with it any leak."""
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.detach().copy_(noise / max(parameter.shape, default=1) ** 0.5)


def find_vocabulary(subject: Decode, case: DecoderCase) -> None:
    def width() -> int:
        try:
            return subject.logits(case, case.tokens(1)).shape[-1]
        except (Misshapen, Rejected):
            return 0

    subject.conventions.detect("logits", lambda: not width())
    # A head is often padded beyond the tokens that can be embedded.
    found = min(width(), max(table_sizes(subject.module), default=width()))
    subject.vocabulary = subject.declared_size("vocabulary") or found
    if min(width(), subject.vocabulary) < 2:
        raise AuditError(
            "The model must map tokens (B, L) to logits (B, L, V), with V of 2 or more. "
            "Wrap it in a module that does, or choose another kind with --as."
        )


def find_targets(subject: Decode, case: DecoderCase) -> None:
    """A known signature is held to its library's shift, so that detection cannot excuse a wrong one."""
    conventions = subject.conventions
    if subject.targets_parameter is None:
        subject.limits.refuse("loss", because="it takes no targets")
    elif "targets" in conventions.pinned_by:
        return
    elif subject.targets_parameter == "targets":
        conventions.pin("targets", "aligned", "nanoGPT's signature")
    elif {"input_ids", "labels"} <= parameters_of(subject.module).keys():
        conventions.pin("targets", "shifted_inside", "transformers' signature")
    else:
        conventions.detect("targets", lambda: misfit(subject, case))


def misfit(subject: Decode, case: DecoderCase) -> float:
    try:
        loss, expected = subject.losses(case)
    except (Misshapen, Rejected):
        return 0.0  # the law reports these
    return float(expected.ratios(loss))
