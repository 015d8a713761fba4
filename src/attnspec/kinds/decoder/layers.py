"""Looks inside a model, to name the first layer at which something goes wrong."""

from torch import Tensor, nn

from attnspec.core.compare import Bounded, as_float64
from attnspec.inside.layers import recording
from attnspec.kinds.decoder.cases import DecoderCase, Inputs
from attnspec.kinds.decoder.subject import Decode, spread


def outputs_of(
    model: Decode, case: DecoderCase, inputs: Inputs, module: nn.Module | None = None
) -> dict[str, Tensor]:
    with recording(module := model.ready(case, module), inputs.tokens.shape) as outputs:
        model.call(case, inputs, module)
    return {name: as_float64(output) for name, output in outputs.items()}


def bounded_outputs(model: Decode, case: DecoderCase, inputs: Inputs) -> dict[str, Bounded]:
    own, up, down = (outputs_of(model, case, inputs, module) for module in (None, *model.neighbours(case)))
    return {
        name: Bounded(own[name], spread(up[name], down[name], case.torch_dtype))
        for name in own
        if name in up and name in down
    }


def first_layer_to_move(
    model: Decode, case: DecoderCase, before: Inputs, after: Inputs, where: Tensor
) -> str | None:
    moved = outputs_of(model, case, after)
    for name, output in bounded_outputs(model, case, before).items():
        if name in moved and not output.only(where[..., None]).admits(moved[name]):
            return name
    return None


def first_layer_to_differ(port: Decode, original: Decode, case: DecoderCase, inputs: Inputs) -> str | None:
    """Layers are paired by name if the two models share their names, and by their outputs if not."""
    ours, theirs = (bounded_outputs(model, case, inputs) for model in (port, original))
    real = inputs.is_real()[..., None]

    def agree(a: Bounded, b: Bounded) -> bool:
        return Bounded(a.value, a.bound + b.bound).only(real).admits(b.value)

    names = list(ours)
    if [name.split("(")[0] for name in names] == [name.split("(")[0] for name in theirs]:
        pairs = zip(names, theirs.values(), strict=True)
        return next((name for name, other in pairs if not agree(ours[name], other)), None)
    # A fused or reordered projection has no counterpart and does no harm, so look past the last match.
    matches = [i for i, name in enumerate(names) if any(agree(ours[name], b) for b in theirs.values())]
    return next(iter(names[max(matches, default=-1) + 1 :]), None)
