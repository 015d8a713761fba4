"""The loss that a model returns beside the one that its logits imply, and the conventions between them."""

from functools import partial
from itertools import product

import torch
from torch import Tensor

from attnspec.core.compare import Bounded, as_float64
from attnspec.core.contract import Offer
from attnspec.core.errors import AuditError, Rejected, assume
from attnspec.core.precision import precision_of
from attnspec.core.reasons import absent, by_api, by_user, gap
from attnspec.infer.attempt import attempt, fails, refusal
from attnspec.infer.declarations import Declaration, agreed, declarations
from attnspec.infer.vocabulary import names
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.oracle import mean_loss
from attnspec.kinds.decoder.signature import Result, declared
from attnspec.kinds.decoder.subject import Decode

MOST_SMOOTHING = 0.5  # beyond this, a label is more noise than label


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


def returned_loss(result: Result) -> Tensor:
    if (loss := result.loss()) is None:
        raise Rejected(gap("it returns no scalar loss; a wrapper that returns the mean would settle it"))
    return loss


def both_losses(model: Decode, case: DecoderCase, inputs: Inputs) -> tuple[Tensor, Bounded]:
    assert inputs.targets is not None
    result, targets = model.call(case, inputs, model.ready(case)), inputs.targets
    loss, noise = returned_loss(result), torch.zeros(())
    logits = attempt(lambda: result.logits(*inputs.tokens.shape)).value
    if logits is None:  # it returns the loss alone; each row's moves by twice its logits' noise
        logits = model.logits(case, plain := inputs.but(targets=None))
        noise = 2 * model.noise(case, plain)
    dtypes = (case.torch_dtype, logits.dtype, loss.dtype)
    coarsest = max(dtypes, key=lambda dtype: precision_of(dtype).u)
    if model.conventions["targets"] == "shifted_inside":
        logits, targets = logits[:, :-1], targets[:, 1:]
    assume((counted := targets != model.ignore_index).any())
    expected = mean_loss(logits.cpu()[counted], targets[counted], coarsest, model.smoothing)
    return loss, Bounded(expected.value, expected.bound + noise)


def fits(model: Decode, case: DecoderCase) -> bool:
    cases = (losses(model, case.but(seed=seed)) for seed in range(3))
    return bool(attempt(lambda: all(expected.admits(returned) for returned, expected in cases)).value)


def find_loss(model: Decode, case: DecoderCase) -> None:
    """A known signature is held to its library's shift, so that detection cannot excuse a wrong one."""
    conventions, name = model.conventions, model.roles.get("targets")
    if name is None:
        model.limits.refuse("loss", because=absent("it takes no targets"))
        return
    is_nanos, is_transformers = name == "targets", name == "labels" and model.is_like_transformers()
    model.offers.append(Offer(name, "loss", "decoder.loss", certain=is_nanos or is_transformers))
    if is_nanos:
        conventions.pin("targets", "aligned", by_api("nanoGPT's signature"))
    elif is_transformers:
        conventions.pin("targets", "shifted_inside", by_api("transformers' signature"))
    if conventions["logits"] == "all" and attempt(lambda: model.logits(case, model.inputs(case))).violation:
        conventions["logits"] = "all_without_targets"
    if reason := refusal(model, case):
        model.limits.refuse("loss", because=reason)
        return
    alphabet = model.alphabet
    model.alphabet = alphabet[1:] if len(alphabet) > 2 else alphabet  # the loss may ignore 0 without saying
    find_reading(model, sharpest(model, case))
    find_ignore_index(model, case.but(ignored=True))
    model.alphabet = alphabet[alphabet != model.ignore_index]
    if model.limits.allow("ignored"):
        model.offers.append(Offer("the label that it ignores", "ignored", "decoder.ignored"))


def sharpest(model: Decode, case: DecoderCase) -> DecoderCase:
    """16 bits cannot tell one reading of a loss from the next, so use float32 if the model runs in it."""
    fine = case.but(dtype="float32")
    is_coarse = case.torch_dtype.itemsize < torch.float32.itemsize
    return fine if is_coarse and fails(model.exercise, fine) is False else case


def find_reading(model: Decode, case: DecoderCase) -> None:
    """The first conventions under which the loss is right, or else the first of all."""
    conventions, share = model.conventions, stated_smoothing(model)
    open_choices = ("labels", "loss", "targets")
    readings = [
        dict(zip(open_choices, values, strict=True))
        for values in product(*map(conventions.candidates, open_choices))
    ]
    for reading in readings:
        conventions.update(reading)
        shares = smoothings(model, case, share) if reading["labels"] == "smoothed" else [0.0]
        for model.smoothing in shares:
            if fits(model, case):
                model.notes += [f"its loss smooths labels by {model.smoothing:.3g}"] * bool(model.smoothing)
                return
    conventions.update(readings[0])
    model.smoothing = share if conventions["labels"] == "smoothed" else 0.0


def stated_smoothing(model: Decode) -> float:
    """The share that the user or the model states, which pins the convention. 0 if neither does."""
    if (setting := model.options.settings.get("label_smoothing")) is not None:
        if not setting.replace(".", "", 1).isdecimal() or float(setting) >= 1:
            raise AuditError(f"label_smoothing must be a number from 0 to below 1, not {setting!r}.")
        model.conventions.pin("labels", "smoothed" if float(setting) else "hard", by_user("--set"))
        return float(setting)
    if found := next(
        (one for one in declarations(model.module, names("label_smoothing")) if one.value), None
    ):
        model.conventions.pin("labels", "smoothed", found.reason)
    return float(found.value) if found else 0.0


def smoothings(model: Decode, case: DecoderCase, stated: float) -> list[float]:
    """A share is a round number, spread over all the classes as torch does, or over the wrong ones alone."""

    def fitted() -> float:
        inputs, ends = labelled(model, case, "targets"), []
        for model.smoothing in (0.0, 1.0):
            returned, expected = both_losses(model, case, inputs)
            ends.append(expected.value)
        return float((as_float64(returned) - ends[0]) / (ends[1] - ends[0]))

    width = model.logits(case, model.inputs(case.but(loss=False))).shape[-1]
    over_wrong_classes = width / (width - 1)
    if stated:
        return [stated, stated * over_wrong_classes]
    share = attempt(fitted).otherwise(0.0)
    shares = [round(share, 3), round(share / over_wrong_classes, 3) * over_wrong_classes]
    return [share for share in shares if 0 < share <= MOST_SMOOTHING]


def declared_ignore_index(model: Decode) -> Declaration | None:
    return agreed(list(declarations(model.module, names("ignore_index"), (int,))))


def find_ignore_index(model: Decode, case: DecoderCase) -> None:
    if (setting := model.options.settings.get("ignore_index")) is not None:
        if not setting.removeprefix("-").isdecimal():
            raise AuditError(f"ignore_index must be a whole number, not {setting!r}.")
        model.ignore_index = int(setting)
        return
    if declaration := declared_ignore_index(model):
        model.ignore_index = declaration.value
        model.notes.append(f"its loss is held to {declaration.reason}; --set ignore_index overrides that")
        return
    width = model.logits(case, model.inputs(case.but(loss=False))).shape[-1]

    def is_special(label: int) -> bool:
        """Whether the loss treats the label as other than a class. Indexing wraps a negative one around."""
        model.ignore_index = label
        inputs = labelled(model, case, "targets")
        assert inputs.targets is not None
        returned, _ = both_losses(model, case, inputs)
        model.ignore_index = -width - 1
        _, as_class = both_losses(model, case, inputs.but(targets=inputs.targets % width))
        return label < -width or not as_class.admits(returned)

    guesses = list(dict.fromkeys([*declared(model.module, "ignore_index"), -100, -1, *model.pad_ids, 0]))
    for model.ignore_index in guesses:
        if fits(model, case):
            model.notes.append(f"its loss ignores the label {model.ignore_index}")
            return
    model.ignore_index = -100
    plain_is_right = fits(model, case.but(ignored=False))
    suspects = [label for label in guesses if label < 0 or model.conventions["loss"] == "cross_entropy"]
    special = (label for label in suspects if attempt(partial(is_special, label)).value)
    mishandled = next(special, None) if plain_is_right else None
    model.ignore_index = -100 if mishandled is None else mishandled
    if mishandled is None:
        model.limits.refuse("ignored", because=absent("no label was found that it ignores; set ignore_index"))
