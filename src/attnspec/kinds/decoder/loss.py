"""The loss that a model returns beside the one that its logits imply, and the conventions between them."""

import contextlib
from itertools import product

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, as_float64
from attnspec.core.errors import AuditError, Misshapen, Rejected
from attnspec.core.precision import precision_of
from attnspec.core.reasons import absent, by_api, gap
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.oracle import mean_loss
from attnspec.kinds.decoder.signature import declared
from attnspec.kinds.decoder.subject import Decode


def losses(model: Decode, case: DecoderCase) -> tuple[Tensor, Bounded]:
    """The loss that it returns, and the one that its logits imply."""
    returned, expected = both_losses(model, case, labelled(model, case, "targets"))
    if model.conventions["loss"] == "with_auxiliary":
        # Other targets reveal the extra term, which depends on none of them and is never negative.
        other, implied = both_losses(model, case, labelled(model, case, "other targets"))
        extra = (as_float64(other) - implied.value).clamp(min=0)
        rounding = 2 * precision_of(case.torch_dtype, "float32").u * (returned.abs() + other.abs()).cpu()
        expected = Bounded(expected.value + extra, expected.bound + implied.bound + rounding)
    return returned, expected


def labelled(model: Decode, case: DecoderCase, purpose: str) -> Inputs:
    """Inputs whose rows ignore different shares of their targets. Padding is always ignored."""
    inputs, targets = model.inputs(case), case.draw(model.alphabet, purpose)
    if case.ignored:
        chance = torch.rand(case.batch, case.length + 1, generator=case.generator("ignored"))
        counted = (chance[:, 1:] > chance[:, :1]) & inputs.is_real()
        counted[0, 1] = inputs.is_real()[0, 1]
        targets = targets.where(counted, model.ignore_index)
    return inputs.but(targets=targets)


def both_losses(model: Decode, case: DecoderCase, inputs: Inputs) -> tuple[Tensor, Bounded]:
    assert inputs.targets is not None
    module, targets = model.ready(case), inputs.targets
    result = model.call(case, inputs, module)
    if (loss := result.loss()) is None:
        raise Rejected(gap("it returns no scalar loss"))
    try:
        logits, noise = result.logits(*targets.shape), torch.zeros(())
    except Misshapen:  # given targets, it returns the loss alone; each row's moves by twice its logits' noise
        logits = model.logits(case, plain := inputs.but(targets=None))
        noise = 2 * model.noise(case, plain)
    dtypes = (case.torch_dtype, logits.dtype, loss.dtype)
    coarsest = max(dtypes, key=lambda dtype: precision_of(dtype).u)
    if model.conventions["targets"] == "shifted_inside":
        logits, targets = logits[:, :-1], targets[:, 1:]
    if not (counted := targets != model.ignore_index).any():
        raise Rejected(absent("no target counts"))
    expected = mean_loss(logits.cpu()[counted], targets[counted], coarsest)
    return loss, Bounded(expected.value, expected.bound + noise)


def fits(model: Decode, case: DecoderCase) -> bool:
    with contextlib.suppress(Rejected, Misshapen):
        cases = (losses(model, case.but(seed=seed)) for seed in range(3))
        return all(expected.admits(returned) for returned, expected in cases)
    return False


def find_loss(model: Decode, case: DecoderCase) -> None:
    """A known signature is held to its library's shift, so that detection cannot excuse a wrong one."""
    conventions, name = model.conventions, model.roles.get("targets")
    if name is None or any(declared(model.module, "label_smoothing")):
        model.limits.refuse(
            "loss", because=gap("it smooths its labels") if name else absent("it takes no targets")
        )
        return
    if "targets" not in conventions.pinned_by and name == "targets":
        conventions.pin("targets", "aligned", by_api("nanoGPT's signature"))
    elif "targets" not in conventions.pinned_by and name == "labels" and model.first_parameter == "input_ids":
        conventions.pin("targets", "shifted_inside", by_api("transformers' signature"))
    if conventions["logits"] == "all":
        try:
            model.logits(case, model.inputs(case))
        except Misshapen:
            conventions["logits"] = "all_without_targets"
        except Rejected as rejection:
            model.limits.refuse("loss", because=rejection.reason)
            return
    alphabet = model.alphabet
    model.alphabet = alphabet[1:] if len(alphabet) > 2 else alphabet  # the loss may ignore 0 without saying
    readings = [
        {"loss": loss, "targets": targets}
        for loss, targets in product(conventions.candidates("loss"), conventions.candidates("targets"))
    ]
    for reading in [*readings, readings[0]]:
        conventions.update(reading)
        if fits(model, case):
            break
    find_ignore_index(model, case.but(ignored=True))
    model.alphabet = alphabet[alphabet != model.ignore_index]


def find_ignore_index(model: Decode, case: DecoderCase) -> None:
    if (setting := model.options.settings.get("ignore_index")) is not None:
        if not setting.removeprefix("-").isdecimal():
            raise AuditError(f"ignore_index must be a whole number, not {setting!r}.")
        model.ignore_index = int(setting)
        return
    width = model.logits(case, model.inputs(case.but(loss=False))).shape[-1]

    def is_special(label: int) -> bool:
        """Whether the loss treats the label as other than a class. Indexing wraps a negative one around."""
        model.ignore_index = label
        with contextlib.suppress(Rejected, Misshapen):
            inputs = labelled(model, case, "targets")
            assert inputs.targets is not None
            returned, _ = both_losses(model, case, inputs)
            model.ignore_index = -width - 1
            _, as_class = both_losses(model, case, inputs.but(targets=inputs.targets % width))
            return label < -width or not as_class.admits(returned)
        return False

    guesses = list(dict.fromkeys([*declared(model.module, "ignore_index"), -100, -1, *model.pad_ids, 0]))
    for model.ignore_index in guesses:
        if fits(model, case):
            model.notes.append(f"its loss ignores the label {model.ignore_index}")
            return
    model.ignore_index = -100
    plain_is_right = fits(model, case.but(ignored=False))
    suspects = [label for label in guesses if label < 0 or model.conventions["loss"] == "cross_entropy"]
    mishandled = next(filter(is_special, suspects), None) if plain_is_right else None
    model.ignore_index = -100 if mishandled is None else mishandled
    if mishandled is None:
        model.limits.refuse("ignored", because=absent("no label was found that it ignores; set ignore_index"))
