"""A loss whose own starting values keep it from learning: the script trains from whatever they now are."""

from attnspec.kinds.siglip import training
from attnspec.kinds.siglip.cases import SCALARS, SiglipCase
from attnspec.kinds.siglip.subject import Loss
from attnspec.repro.models import Models, place
from attnspec.repro.program import Program

RECIPE = ("features", "noise", "steps", "rate", "fresh_pairs")


def from_its_own_start(loss: Loss, fresh: object, case: SiglipCase) -> str:
    program = Program()
    module = place("subject", Models(program, loss, fresh).origin(loss.function)[0])
    scalars = [place(module, loss.slots[name].name) for name in SCALARS if name in loss.learnable]
    with loss.chunked(None) as option:
        call = ", ".join(["x", "y", *(f"{name}={size}" for name, size in option.items())])
    recipe = {name: getattr(training, name.upper()) for name in RECIPE}
    recipe |= {"seed": case.generator("training").initial_seed(), "n": case.n, "width": case.width}
    recipe |= {"normalise": loss.conventions["normalisation"] == "caller"}
    return (
        f"{module}.to({loss.options.device!r}).eval()\n"
        f"def loss(x, y):\n    x, y = x.to({loss.options.device!r}), y.to({loss.options.device!r})\n"
        f"    return [t for t in tensors({module}({call})) if t.numel() == 1][{loss.position}]\n"
        f"recall = recall_after_training(loss, [{', '.join(scalars)}], **{recipe!r})\n"
        f"if not recall > {training.ALIGNED!r}:\n"
        '    sys.exit(f"FAIL: after training, recall@1 on fresh pairs is {recall:.3f}")'
    )
