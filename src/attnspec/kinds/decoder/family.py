"""Tells a causal language model from the other families of model, which these laws would wrong."""

from collections.abc import Iterator

import torch
from torch import nn

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Reason, by_declaration
from attnspec.infer.attempt import attempt
from attnspec.infer.declarations import Declaration, declarations, named_as
from attnspec.infer.signatures import REQUIRED
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.signature import table_sizes
from attnspec.kinds.decoder.subject import Decode

# An encoder looks as much ahead as back, and a causal model not at all. This is halfway.
AS_MUCH_AHEAD = 1 / 2
# A head is padded to a round size, or leaves out a few special tokens. Both are small shares of the table.
HEAD_MISMATCH = 1 / 10


def another_family(family: str, evidence: object, step: str = "") -> AuditError:
    step = step or "To hold it to the laws of one all the same, pass --as decoder."
    return AuditError(f"It seems to be {family}, not a causal language model, going by {evidence}. {step}")


def named_with(thing: object, concept: str) -> Reason | None:
    return next(filter(None, (named_as(thing, word) for word in names(concept))), None)


def flags(module: nn.Module, *known: str, value: bool, configs: bool = True) -> Iterator[Declaration]:
    return (flag for flag in declarations(module, known, (bool,), configs=configs) if flag.value is value)


def declares_causality(module: nn.Module) -> bool:
    """What it says of itself as a whole comes before what its parts say."""
    # An encoder's classes may serve as a decoder too, and then this flag says which they are.
    if any(flags(module, "is_decoder", value=False, configs=False)):
        return False
    if any(flags(module, "use_bidirectional_attention", value=True)):
        return False
    if named_with(module, "causal_word") or any(flags(module, "is_decoder", value=True)):
        return True
    if named_with(module, "encoder_word"):
        return False
    buffers = {word for name, _ in module.named_buffers() for word in words_of(name.rpartition(".")[2])}
    return (
        any(named_with(part, "causal_word") for part in module.modules())
        or any(flags(module, *names("causal"), value=True))
        or not buffers.isdisjoint(names("causal_word"))
    )


def require_a_decoders_signature(model: Decode) -> None:
    """Before any call, because these families take none of ours."""
    if model.options.kind:
        return
    first, parameters = model.first_parameter, model.parameters
    if first in names("images"):
        step = "Audit one of its attention modules instead."
        raise another_family("a vision model", f"its parameter {first}", step)
    required = [name for name, default in parameters.items() if default is REQUIRED]
    second_streams = [name for name in parameters if name in names("decoder_tokens")]
    if first in names("source_tokens"):
        second_streams += [name for name in required if name in names("targets")]
    evidence = [flag.reason for flag in flags(model.module, "is_encoder_decoder", value=True)]
    evidence += [by_declaration(f"its parameter {name}") for name in second_streams]
    if evidence:
        step = "Audit one of its attention modules, or wrap it in a module that fixes the encoder's input."
        raise another_family("an encoder-decoder", evidence[0], step)
    if name := named_with(model.module, "classifier_word"):
        raise another_family("a classifier", name)


def require_a_decoders_head(model: Decode, width: int) -> None:
    """One row of scores for a whole sequence predicts the next token only if it has one for each token."""
    if model.conventions["logits"] != "last" or model.options.kind or not (rows := table_sizes(model.module)):
        return
    fits_a_table = any(abs(width - size) <= HEAD_MISMATCH * size for size in rows)
    is_padded = width > min(rows) and declares_causality(model.module)
    if not fits_a_table and not is_padded:
        evidence = f"its {width} scores for each sequence, where no table of its own has that many tokens"
        raise another_family("a classifier or a sentence encoder", evidence)


def require_a_decoders_direction(model: Decode, case: DecoderCase) -> None:
    """A model that is causal but for a leak goes on to the laws, and so does one that says it is causal."""
    if model.options.kind or declares_causality(model.module):
        return
    inputs = model.inputs(case)
    late = inputs.places() >= case.length // 2

    def influence(source: torch.Tensor) -> float:
        moved = model.logits(case, model.rewritten(case, inputs, source)) - model.logits(case, inputs)
        return float(moved[~source].abs().mean())

    def looks_both_ways() -> bool:
        ahead, back = influence(late), influence(~late)
        return ahead > AS_MUCH_AHEAD * back and ahead > float(model.noise(case, inputs))

    if attempt(looks_both_ways, case).value:
        raise another_family(
            "a masked language model or another bidirectional encoder",
            "its logits, which read later tokens about as much as earlier ones",
            "If it is meant to be causal, its mask is lost: pass --as decoder to make that a finding.",
        )
