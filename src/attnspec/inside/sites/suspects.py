"""The steps of a site that are likeliest to hold each sort of slip. A finding shows their lines."""

from collections.abc import Iterable

import torch

from attnspec.infer.vocabulary import names
from attnspec.inside.replay import SOFTMAXES, Stretch
from attnspec.inside.sites.vectors import Vectors
from attnspec.inside.source_lines import lines_that_assign
from attnspec.inside.tape import Step, Value, lines_of, upstream

COPIES = ("clone", "to_copy", "expand")
TRIANGLES = ("tril", "triu")
COMPARING = {*TRIANGLES, "lt", "le", "gt", "ge", "eq", "ne", "bitwise_not", "logical_not", "bitwise_and"}
PAIRING = ("neg", "cat", "stack", "flip", "index", "mm", "bmm", "roll", "repeat", "repeat_interleave")


def regroups(step: Step) -> bool:
    """Whether it is a reshape that neither only splits axes nor only joins them."""

    def cuts(value: Value) -> set[int]:
        return set(torch.tensor([1, *value.tensor.shape]).cumprod(0).tolist())

    if step.name not in ("view", "unsafe_view"):
        return False
    before, after = cuts(step.inputs[0]), cuts(step.results[0])
    return not (before <= after or after <= before)


def reshapes(*stretches: Stretch) -> list[Step]:
    return moving(step for stretch in stretches for step in stretch.steps)


def moving(steps: Iterable[Step]) -> list[Step]:
    """Those that move elements, and first those that most often do so by mistake."""

    def innocence(step: Step) -> tuple[bool, bool]:
        return not regroups(step), step.name not in ("transpose", "permute", "cat", "roll")

    return sorted((step for step in steps if not step.pointwise and step.name not in COPIES), key=innocence)


def arithmetic(between: Stretch) -> list[Step]:
    """The steps that compute, the last first."""
    others = (*SOFTMAXES, *TRIANGLES, "masked_fill")
    return [step for step in reversed(between.steps) if step.pointwise or step.reduces or step.name in others]


def additions(between: Stretch) -> list[Step]:
    """The steps that bring a mask or a bias to the scores, the last first."""
    return [
        step for step in reversed(between.steps) if step.name in TRIANGLES or tensors_added(between, step)
    ]


def tensors_added(between: Stretch, *steps: Step) -> list[Value]:
    constants = (value for step in steps or between.steps for value in between.constants(step))
    return [value for value in constants if value.tensor.numel() > 1]


def making_of_additions(between: Stretch) -> list[Step]:
    """The last first."""
    return upstream(tensors_added(between), lambda step: not step.results[0].live)[::-1]


def masking(between: Stretch) -> list[Step]:
    """Where a mask is applied, and then where it is made."""
    made = [step for step in making_of_additions(between) if step.name in COMPARING]
    return [*additions(between)[:1], *made, *additions(between)]


def turning(vectors: Vectors) -> list[Step]:
    """The steps with a table, and then those that add the halves or pair the channels."""
    sums = [step for step in vectors.after_tables if step.name in ("add", "sub")]
    return [*vectors.tables, *sums, *vectors.stretch.having(PAIRING)]


def making_of_tables(vectors: Vectors) -> list[str]:
    """Lines: the one that ran in the constructor, and then those that ran now."""
    steps = upstream(vectors.table_values)
    holders = dict.fromkeys(step.call.module for step in (*steps, *vectors.tables) if step.call.module)
    built = [line for module in holders for line in lines_that_assign(module, names("frequency_attribute"))]
    ran = [step for step in steps if step.name in ("mul", "div", "pow", "reciprocal", *PAIRING)]
    return [*built[:1], *lines_of(ran), *built[1:]]


def parting(step: Step, later: Step) -> list[str]:
    """The outermost line of a step that a later one is no longer under."""
    others = [*reversed(later.lines), *[""] * len(step.lines)]
    return [own for own, other in zip(reversed(step.lines), others, strict=False) if own != other][:1]
