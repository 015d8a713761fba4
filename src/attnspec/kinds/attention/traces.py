"""The exact traces as calls of attention."""

from torch import Tensor

from attnspec.core.compare import Bounded
from attnspec.core.traces import traces
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.inputs import Inputs

TRACES = traces("attention")


def with_shape_of_trace(case: AttentionCase) -> AttentionCase:
    trace = TRACES[str(case.trace)]
    (queries, width), (keys, value_width) = trace.inputs["q"].shape, trace.inputs["v"].shape
    options = {
        name: tuple(value) if isinstance(value, list) else value for name, value in trace.options.items()
    }
    present = {"mask": "all", "bias": "zero", "sinks": "normal"}
    options |= {name: recipe for name, recipe in present.items() if name in trace.inputs}
    sizes = {"queries": queries, "keys": keys, "width": width, "value_width": value_width}
    return case.but(**sizes, **options, grad="all" if "upstream" in trace.inputs else "")


def inputs_of_trace(case: AttentionCase) -> tuple[Inputs, Tensor | None]:
    given = {name: x.to(case.torch_dtype) for name, x in TRACES[str(case.trace)].inputs.items()}
    tensors = {name: x.flatten() if name == "sinks" else x[None, None] for name, x in given.items()}
    upstream, mask = tensors.pop("upstream", None), tensors.pop("mask", None)
    inputs = case.inputs().but(**tensors)
    return inputs if mask is None else inputs.but(mask=mask.bool()), upstream


def exactly(case: AttentionCase, step: str, oracle: Bounded) -> Bounded:
    """Rounding the exact inputs to the dtype costs at most as much again as the bound."""
    return Bounded(TRACES[str(case.trace)].steps[step].reshape(oracle.value.shape), 2 * oracle.bound)
