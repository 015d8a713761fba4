"""Gives a parameter of unknown name the role that it behaves as."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attnspec.core.reasons import by_declaration, by_fit
from attnspec.infer.attempt import attempt
from attnspec.infer.vocabulary import names, words_of
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.subject import Decode


def distance(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> float:
    """Infinite if the model refuses either call, and just short of that for NaN."""
    largest = torch.finfo(torch.float64).max
    return attempt(lambda: float((first() - second()).abs().max().nan_to_num(nan=largest))).otherwise(
        math.inf
    )


def free_parameters(model: Decode) -> list[str]:
    roles = model.roles
    return [name for name in model.parameters if name not in roles.values() and not roles.is_the_users(name)]


def find_roles(model: Decode, case: DecoderCase) -> None:
    for name in free_parameters(model):
        default, words = model.parameters[name], words_of(name)
        if words and words[-1] in names("cache_word") and (default is None or default is False):
            if (role := "cache" if default is None else "use_cache") not in model.roles:
                model.roles.assign(role, name, by_declaration("its name"))
        elif default is None:
            for role, behaves_so in BEHAVIOURS.items():
                if role not in model.roles and plays(model, case, name, role, behaves_so):
                    model.roles.assign(role, name, by_fit("its behaviour"))
                    break


def plays(
    model: Decode, case: DecoderCase, name: str, role: str, behaves_so: Callable[[Decode, DecoderCase], bool]
) -> bool:
    model.roles[role] = name
    outcome = attempt(lambda: behaves_so(model, case), case)
    del model.roles[role]
    return bool(outcome.value)


def changes_nothing(model: Decode, case: DecoderCase, inputs: Inputs) -> bool:
    plain = Inputs(inputs.tokens)
    moved = distance(lambda: model.logits(case, inputs), lambda: model.logits(case, plain))
    return moved <= float(model.noise(case, plain))


def hides_the_start(model: Decode, case: DecoderCase, inputs: Inputs) -> bool:
    """Whether the first half of the tokens is nearer to being hidden from the second than to being seen."""
    early = inputs.places() < case.length // 2

    def influence(given: Inputs) -> float:
        moved = model.logits(case, model.rewritten(case, given, early)) - model.logits(case, given)
        return float(moved[~early].abs().max().nan_to_num())

    seen = influence(plain := Inputs(inputs.tokens))
    return seen > float(model.noise(case, plain)) and influence(inputs) < seen / 2


def as_targets(model: Decode, case: DecoderCase) -> bool:
    inputs, module = model.inputs(case), model.ready(case)
    first, second = (
        model.call(case, inputs.but(targets=case.draw(model.alphabet, purpose)), module).loss()
        for purpose in ("targets", "other targets")
    )
    return first is not None and second is not None and not first.equal(second)


def as_documents(model: Decode, case: DecoderCase) -> bool:
    inputs = model.inputs(case)
    two = 1 + (inputs.places() >= case.length // 2).long()
    is_one_neutral = changes_nothing(model, case, inputs.but(documents=torch.ones_like(two)))
    return is_one_neutral and hides_the_start(model, case, inputs.but(documents=two))


def as_padding(model: Decode, case: DecoderCase) -> bool:
    inputs = model.inputs(case)
    unpadded, padded = inputs.but(real=inputs.is_real()), inputs.but(real=inputs.places() >= case.length // 2)
    for encoding in model.conventions.candidates("padding_mask"):
        with model.conventions.supposing(padding_mask=encoding):
            if changes_nothing(model, case, unpadded) and hides_the_start(model, case, padded):
                return True
    return False


def as_positions(model: Decode, case: DecoderCase) -> bool:
    inputs = model.inputs(case)
    counted, halved = inputs.but(positions=inputs.places()), inputs.but(positions=inputs.places() // 2)
    for shape in model.conventions.candidates("positions"):
        with model.conventions.supposing(positions=shape):
            if changes_nothing(model, case, counted) and not changes_nothing(model, case, halved):
                return True
    return False


# Documents come before padding, since a mask of 0 and 1 is also two documents.
BEHAVIOURS = {"targets": as_targets, "documents": as_documents, "real": as_padding, "positions": as_positions}
