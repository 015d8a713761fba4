"""Which mutants count: those that build, take the subject's ordinary call, and change its output."""

import copy
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from attnspec.core.cases import Case
from attnspec.inside.weights import enliven
from benchmarks.mutants.mutant import Mutant, applied, mutants_in
from benchmarks.mutants.source import source_lines
from benchmarks.mutants.subject import Call, Subject, seeded

# Of the largest output. Reordering float32 sums in models this small moves it by about a hundredth of that.
ROUNDING = 1e-4


def lively(subject: Subject) -> nn.Module:
    module = subject.build()
    enliven(module, Case())
    return module


def output_of(module: nn.Module, call: Call) -> Tensor:
    """The logits, or all that a layer returns, in one row."""
    with torch.no_grad():
        output = seeded(lambda: module(**call) if isinstance(call, Mapping) else module(*call))
    output = getattr(output, "logits", output)
    parts = output if isinstance(output, tuple) else [output]
    return torch.cat([part.flatten() for part in parts if isinstance(part, Tensor)])


def differs(output: Tensor, expected: Tensor) -> bool:
    if output.shape != expected.shape:
        return True
    return not torch.allclose(output, expected, rtol=0, atol=ROUNDING * expected.abs().max().item())


def counted_mutants(subject: Subject) -> list[Mutant]:
    original = lively(subject)  # the library is imported before anything is traced
    expected = output_of(copy.deepcopy(original), subject.call)
    if not expected.isfinite().all():
        raise ValueError(f"{subject.name} gives a NaN or an infinity before it is mutated.")
    with source_lines(subject.package) as building:
        module = subject.build()
    call = subject.call
    with source_lines(subject.package) as calling:
        output_of(module, call)

    def counts(mutant: Mutant) -> bool:
        first, last = mutant.span
        must_build = any(first <= line <= last for line in building[mutant.file])
        try:
            with applied(mutant), warnings.catch_warnings(action="ignore"):
                module = lively(subject) if must_build else copy.deepcopy(original)
                output = output_of(module, copy.deepcopy(call))
        except Exception:  # whoever made this slip would see it at once
            return False
        return differs(output, expected)

    files = sorted({*building, *calling})
    return [m for file in files for m in mutants_in(file, building[file] | calling[file]) if counts(m)]
