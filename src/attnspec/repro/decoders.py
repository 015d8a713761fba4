"""What only a decoder's script needs: `hf:` models, weights from a seed, and leaks in gradients alone."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attnspec.core.autodiff import tensors_in
from attnspec.core.subject import Subject
from attnspec.inside.weights import enliven
from attnspec.kinds.decoder import pretrained
from attnspec.kinds.decoder.leaks import SCALES
from attnspec.repro.models import Models
from attnspec.repro.program import Program

DRAWS = """
def generator(name):
    return torch.Generator().manual_seed(random.Random(f"{seed} {{name}}").getrandbits(32))


enliven(subject := copy_of(subject), types.SimpleNamespace(generator=generator))
"""


def pretrained_model(name: str, subject: Subject) -> tuple[str, Any]:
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


def weights_from_seed(subject: Any) -> str:
    if subject.kind != "decoder" or subject.conventions["weights"] != "random":
        return ""
    _, definition = inspect.getsource(enliven).split("\n", 1)
    return f"\ndef enliven(module, case):\n{definition}\n{DRAWS.format(seed=subject.options.seed)}"


def gradient_leak(fresh: Any, given: Mapping[str, Any]) -> str:
    """The program for a leak that `assert_blind`, called with `given`, found in the gradients."""
    model, case, inputs = given["model"], given["case"], given["inputs"]
    program, module = Program(), model.ready(case)
    Models(program, model, fresh).name(module)
    result = model.call(case, inputs, module)
    logits = result.logits(*inputs.tokens.shape)
    shapes = [tensor.shape for tensor in tensors_in(result.returned)]
    arguments = {"tokens": model.placed(inputs.tokens), "keywords": model.keywords(inputs)}
    arguments |= {"logits_at": shapes.index(logits.shape), "seed": case.seed, "scales": SCALES}
    arguments |= {name: model.placed(given[name]) for name in ("hidden", "watched")}
    ending = program.call("check_no_gradient", [module], arguments)()
    return "\n".join(program.lines(ending, len(program.steps), every_call=False))
