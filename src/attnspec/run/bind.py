"""From a loaded object to a subject: finds its kind, probes it into a contract, and has it sign that."""

import os
import platform
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch

from attnspec.core.clauses import clauses
from attnspec.core.contract import Contract
from attnspec.core.defaults import their_defaults
from attnspec.core.errors import AuditError
from attnspec.core.kind import kinds
from attnspec.core.options import DTYPES, Options, require_one_of
from attnspec.core.reasons import Source
from attnspec.core.subject import Subject
from attnspec.infer.signatures import parameters_of
from attnspec.infer.vocabulary import names
from attnspec.inside.arguments import is_float, leaves
from attnspec.inside.modules import evaluating_copy
from attnspec.loading.adapters import applied, first_keyword, take_first_by_position
from attnspec.loading.examples import with_example
from attnspec.loading.targets import autograd_function, instantiate, load, notes_on_loading
from attnspec.report.model import Profile

TAKE_EXAMPLES = ("mha", "decoder")


@dataclass(frozen=True)
class Built:
    """A target that can be called, with the options that name its original built too."""

    thing: Any
    options: Options
    notes: tuple[str, ...] = ()


def callable_as_usual(thing: Any, options: Options) -> Any:
    if function := autograd_function(thing):
        return applied(function)
    if isinstance(thing, torch.nn.Module) and any(map(first_keyword, thing.modules())):
        take_first_by_position(thing := evaluating_copy(thing, options.device))
    return thing


def kind_of(thing: Any, options: Options) -> str:
    if options.kind or options.like:
        return options.kind or "attention"
    for kind in reversed(kinds().values()):
        if kind.prober.resembles(thing):
            return kind_by_example(thing, options, kind.name) if kind.name in TAKE_EXAMPLES else kind.name
    raise AuditError(f"Cannot tell what the target computes. Say so with --as {'|'.join(kinds())}.")


def kind_by_example(thing: Any, options: Options, resembled: str) -> str:
    """A language model starts from integers, whatever its parameters are called."""
    if not options.example:
        return resembled
    if not options.example.asked:  # it may be meant for something else in the file, so it is not read
        takes_images = next(iter(parameters_of(thing)), "") in names("images")
        return "mha" if takes_images else resembled
    tensors = [value for _, value in leaves(options.example.call) if torch.is_tensor(value)]
    if tensors and is_float(tensors[0]):
        return "mha"
    has_tokens = tensors and tensors[0].ndim == 2 and tensors[0].dtype in (torch.int32, torch.int64)
    return "decoder" if has_tokens else resembled


def seed(options: Options) -> None:
    """Every worker builds the same weights."""
    torch.default_generator.manual_seed(options.seed % 2**63)


def build(thing: Any, options: Options) -> Built:
    notes, options = notes_on_loading(thing), with_example(options, thing)
    seed(options)
    with their_defaults():
        thing = instantiate(thing)
    if options.against is not None:
        seed(options)
        original = load(options.against) if isinstance(options.against, str) else options.against
        notes += [note for note in notes_on_loading(original) if note not in notes]
        options = replace(options, against=callable_as_usual(instantiate(original), options))
    return Built(callable_as_usual(thing, options), options, tuple(notes))


def probe(built: Built) -> Contract:
    options = built.options
    kind = kind_of(built.thing, options)
    if options.against is not None and kind != "decoder":
        raise AuditError(f"--against compares two decoders, and this target is of kind {kind}.")
    if options.example and options.example.asked and kind not in TAKE_EXAMPLES:
        raise AuditError(
            f"An example is for modules and decoders, and this target is of kind {kind}. "
            "Leave it out, and give further arguments with --set role.NAME=ROLE or functools.partial."
        )
    seed(options)
    subject = kinds()[kind].prober.probed(built.thing, options)
    subject.notes += built.notes
    parameters = [*subject.roles.values(), *subject.unexercised]
    for name in options.require:
        if not ("." in name and options.properties):  # whose clauses are checked once the laws have run
            known = [*subject.features, *DTYPES, *parameters, *clauses()]
            require_one_of(f"{kind} feature, parameter or clause", name, known)
    return subject.contract()


def signed(built: Built, contract: Contract) -> Subject:
    """A new subject, so that nothing that probing did to its copy reaches the laws."""
    seed(built.options)
    subject = kinds()[contract.kind].prober.unprobed(built.thing, built.options)
    subject.thing = built.thing
    subject.sign(contract)
    return subject


def bind(thing: Any, options: Options) -> Subject:
    built = build(thing, options)
    return signed(built, probe(built))


def bind_again(subject: Subject, **changes: Any) -> Subject:
    """The same target under other options."""
    built = Built(subject.thing, replace(subject.options, kind=subject.kind, **changes))
    return signed(built, probe(built))


def limits_worth_telling(contract: Contract) -> dict[str, str]:
    """An option that it never had is told by its clause, and so is a dtype that was not asked for."""
    told = {
        limit.name: str(limit.because)
        for limit in contract.limits
        if limit.because.source is not Source.ABSENCE
        if not (limit.because.source is Source.USER and limit.features <= set(DTYPES))
    }
    return told | {s.name: f"of those tried, only {', '.join(map(str, s.taken))}" for s in contract.sizes}


def profile_of(subject: Subject) -> Profile:
    device, contract = torch.device(subject.options.device), subject.contract()
    return Profile(
        kind=subject.kind,
        roles={role.name: role.value for role in contract.roles},
        conventions={choice.name: choice.value for choice in contract.conventions},
        pinned_by={choice.name: choice.because.text for choice in contract.conventions if choice.because},
        limits=limits_worth_telling(contract),
        unexercised={"parameters": list(contract.unexercised)},
        caveats=list(contract.caveats),
        notes=list(contract.notes),
        layers={layer.name: dict(layer.facts) for layer in contract.layers},
        versions={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{name: metadata.version(name) for name in ("attnspec", "hypothesis")},
        },
        hardware={
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
            "machine": platform.machine(),
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "cores": str(os.cpu_count()),
        },
    )
