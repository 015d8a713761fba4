"""What only a decoder's script needs: `hf:` models, weights from a seed, and leaks in gradients alone."""

import inspect
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from attnspec.core.autodiff import tensors_in
from attnspec.core.cases import Case
from attnspec.core.laws import Law
from attnspec.infer.attempt import attempt
from attnspec.inside.slopes import STEPS
from attnspec.inside.weights import enliven, weights_of
from attnspec.kinds.decoder import pretrained
from attnspec.kinds.decoder.cases import DecoderCase
from attnspec.kinds.decoder.gradients import WrongGradient, as_trained, inputs_of, trainable
from attnspec.kinds.decoder.leaks import SCALES, GradientLeak
from attnspec.kinds.decoder.prelude import check_no_gradient, check_slope
from attnspec.kinds.decoder.subject import Decode
from attnspec.repro.models import Models
from attnspec.repro.program import Program
from attnspec.repro.replays import Body
from attnspec.repro.reproducing import Reproducing

DRAWS = """
def generator(name):
    return torch.Generator().manual_seed(random.Random(f"{seed} {{name}}").getrandbits(32))


enliven(subject := copy_of(subject), types.SimpleNamespace(generator=generator))
"""


class DecoderReproducing(Reproducing):
    subject: Decode

    def bodies(self, law: Law, case: Case) -> Iterator[Body]:
        violation = attempt(partial(law.body, self.subject, case), case).violation
        if isinstance(violation, GradientLeak) and isinstance(case, DecoderCase):
            yield Body(gradient_leak(self, case, violation))
        elif isinstance(violation, WrongGradient) and isinstance(case, DecoderCase):
            yield Body(wrong_gradient(self, case, violation))
        else:
            yield from super().bodies(law, case)

    def pretrained(self, name: str) -> tuple[str, Any]:
        return pretrained_model(name, self.subject)

    def preparation(self) -> str:
        if self.subject.conventions["weights"] != "random":
            return ""
        _, definition = inspect.getsource(enliven).split("\n", 1)
        return f"\ndef enliven(module, case):\n{definition}\n{DRAWS.format(seed=self.subject.options.seed)}"

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """They come from a seed, unless they had no values."""
        return {name: module.get_parameter(name) for name in self.subject.filled}

    def only_sizes_a_bound(self, module: nn.Module) -> bool:
        """Whether it is one of the jittered copies."""
        pairs = zip(weights_of(module).values(), weights_of(self.subject.module).values(), strict=True)
        return not all(ours.equal(theirs.to(ours.dtype)) for ours, theirs in pairs)


def pretrained_model(name: str, subject: Decode) -> tuple[str, Any]:
    """The lines that build an `hf:` target, and the model. A tiny one carries its whole config."""
    real, remote = subject.conventions["weights"] == "real", subject.options.settings.get("remote_code")
    model: Any = pretrained.build(name, subject.options, real=real)
    trust = ", trust_remote_code=True" * (remote == "true")
    stored = f"from_pretrained({str(Path(name).resolve()) if Path(name).is_dir() else name!r}{trust})"
    if real:
        return f"subject = transformers.AutoModelForCausalLM.{stored}\n", model
    kind = f"transformers.{type(model.config).__name__}"
    if trust:
        kind = f"type(transformers.AutoConfig.{stored}.get_text_config(decoder=True))"
    config = f"config = {kind}.from_dict({Program().spell(model.config.to_diff_dict())()})\n"
    config += f"config.name_or_path = {model.config.name_or_path!r}\n" * bool(trust)  # where its code is
    built = f"transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32{trust})"
    return f"{config}subject = {built}\n", model


def gradient_leak(kind: DecoderReproducing, case: DecoderCase, leak: GradientLeak) -> str:
    """The audit finds such a leak through hooks, which no recording shows."""
    model, inputs = kind.subject, leak.inputs
    program, module = Program(), model.ready(case)
    Models(program, kind).name(module)
    result = model.call(case, inputs, module)
    logits = result.logits(*inputs.tokens.shape)
    shapes = [tensor.shape for tensor in tensors_in(result.returned)]
    arguments = {"tokens": model.placed(inputs.tokens), "keywords": model.keywords(inputs)}
    arguments |= {"logits_at": shapes.index(logits.shape), "seed": case.seed, "scales": SCALES}
    arguments |= {"hidden": model.placed(leak.hidden), "watched": model.placed(leak.watched)}
    ending = program.call("check_no_gradient", [module], arguments)()
    lines = program.lines(ending, len(program.steps), every_call=False)
    return "\n".join(["", inspect.getsource(check_no_gradient), "", *lines])


def wrong_gradient(kind: DecoderReproducing, case: DecoderCase, wrong: WrongGradient) -> str:
    """A recording would hold the gradients of one copy as mere numbers, and so could never pass."""
    model = kind.subject
    case = as_trained(model, case)
    program, module = Program(), model.ready(case)
    Models(program, kind).name(module)
    inputs = model.completed(case, inputs_of(model, case))
    result = model.call(case, inputs, module)
    sizes = [tensor.numel() for tensor in tensors_in([result.returned, result.kept])]
    seeds = {name: case.generator(f"{wrong.direction} {name}").initial_seed() for name in trainable(module)}
    arguments = {"tokens": model.placed(inputs.tokens), "keywords": model.keywords(inputs)}
    arguments |= {"output_at": sizes.index(wrong.upstream.numel()), "seed": case.seed}
    arguments |= {"upstream": wrong.upstream, "step": STEPS[0], "seeds": seeds, "allowed": wrong.allowed}
    ending = program.call("check_slope", [module], arguments)()
    lines = program.lines(ending, len(program.steps), every_call=False)
    return "\n".join(["", inspect.getsource(check_slope), "", *lines])
