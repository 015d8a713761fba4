"""Replays a case, and writes down every call of the subject and what the law then compared."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnspec.core.autodiff import tensors_in
from attnspec.core.cases import Case
from attnspec.core.compare import Bounded
from attnspec.core.errors import Violation
from attnspec.core.trial import Tensors, Watcher
from attnspec.infer.signatures import parameters_of
from attnspec.repro.models import Models
from attnspec.repro.program import Program, Source
from attnspec.repro.tracer import Tracer

if TYPE_CHECKING:
    from attnspec.repro.reproducing import Reproducing

MOST_COMPARED = 16  # elements of a constant expectation; the worst are kept
BACKENDS: dict[str, Callable[[], bool]] = {
    "MATH": torch.backends.cuda.math_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
}


def sdpa_backends() -> list[str]:
    return [name for name, is_enabled in BACKENDS.items() if is_enabled()]


class Stopped(BaseException):
    """The first call is written down, and must not run. `backward` is the pass that might have followed."""

    def __init__(self, backward: Source | None) -> None:
        self.backward = backward


@dataclass(frozen=True)
class Comparison:
    violation: Violation
    source: Source
    steps: int  # of the program, before it


class Recorder(Watcher):
    def __init__(
        self, kind: "Reproducing", case: Case, *, dry: bool = False, interrupt_at: int | None = None
    ) -> None:
        super().__init__()
        self.kind, self.case, self.dry = kind, case, dry
        self.program = Program()
        self.tracer = Tracer(self.program, interrupt_at)
        self.models = Models(self.program, kind)
        self.backends = sdpa_backends()
        self.comparisons: list[Comparison] = []  # those that failed

    def calling(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.dry else self.outer.calling()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.watching(), self.tracer:
            yield

    def call(
        self, callee: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not self.tracer.active:  # a part of the subject
            return run(*args, **kwargs)
        program = self.program
        with self.tracer.paused():
            if (name := self.models.name(callee)) is None:
                return run(*args, **kwargs)
            keywords = self.kind.hidden_keywords(callee) | dict(kwargs)
            named = [*zip(parameters_of(callee) or ["x"] * len(args), args, strict=False), *keywords.items()]
            for parameter, value in named:
                # The subject may write into any of these, as it does into a cache that starts empty.
                if isinstance(value, Tensor | list | dict | SimpleNamespace) and not program.knows(value):
                    self.learn(value, program.define(parameter, program.spell(value)))
            result_name = program.define("result", program.call(name, args, keywords), calls=True)
            program.surround(self.contexts())
            if self.dry:
                raise Stopped(self.blind_backward(result_name, tensors_in([args, kwargs])))
            state = torch.get_rng_state()
            result = run(*args, **kwargs)
            seeded = torch.Generator().manual_seed(self.case.seed).get_state()
            if state.equal(seeded) and not state.equal(torch.get_rng_state()):
                program.precede(f"torch.manual_seed({self.case.seed})")
            self.learn(result, result_name)
            for index, tensor in enumerate(tensors_in(result)):
                program.call_it(tensor, program.define("output", f"tensors({result_name})[{index}]"))
            return result

    def contexts(self) -> list[str]:
        contexts = [] if torch.is_grad_enabled() else ["torch.no_grad()"]
        if (backends := sdpa_backends()) != self.backends:
            contexts.append(f"sdpa_kernel([{', '.join(f'SDPBackend.{name}' for name in backends)}])")
        return contexts

    def learn(self, value: Any, expression: str) -> None:
        """Name the parts of a result, such as a cache, that a later call may be given."""
        if (
            value is None
            or isinstance(value, bool | int | float | str)
            or (type(value) is tuple and not value)
        ):
            return
        self.program.call_it(value, expression)
        if isinstance(value, Mapping | tuple | list):
            for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                self.learn(part, f"{expression}[{key!r}]")
        elif expression.isidentifier() and not isinstance(value, Tensor):
            for key, part in getattr(value, "__dict__", {}).items():
                self.learn(part, f"{expression}.{key}")

    def blind_backward(self, result: str, given: Tensors) -> Source | None:
        if not torch.is_grad_enabled():
            return None
        leaves = self.program.spell([tensor for tensor in given if tensor.requires_grad])
        first = f"tensors({result})[0]"
        return lambda: f"gradients([{first}], [torch.ones_like({first})], {leaves()})"

    def backward(
        self, run: Callable[[], Tensors], outputs: Tensors, upstream: Tensors, leaves: Tensors
    ) -> Tensors:
        program = self.program
        with self.tracer.paused():
            self.models.name_weights()
            if not all(map(program.knows, outputs + leaves)):
                return run()
            for flow in upstream:
                if not program.knows(flow):
                    program.call_it(flow, program.define("upstream", program.spell(flow)))
            source = program.call("gradients", (outputs, upstream, leaves), {})
            name = program.define("grads", source, calls=True)
            found = run()
            for index, gradient in enumerate(found):
                program.call_it(gradient, f"{name}[{index}]")
            return found

    def make(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        with self.tracer.paused():
            maker = self.models.maker(function)
            for value in arguments.values():
                self.models.name_part(value)
            name = self.program.define("cache", self.program.call(maker, (), dict(arguments)), effect=True)
            self.learn(made := function(**arguments), name)
            return made

    def comparison_behind(self, failure: AssertionError) -> Comparison | None:
        """The one that raised `failure`, or whose message a law took into a violation of its own."""
        own = [one for one in self.comparisons if one.violation is failure]
        quoted = [one for one in self.comparisons if str(one.violation) in str(failure)]
        return next(iter(own + quoted), None)

    def mismatch(self, violation: Violation, actual: Tensor | None, expected: Bounded, what: str) -> None:
        program = self.program
        if actual is None or not (program.knows(actual) or program.knows(expected.value)):
            return
        value, bound = expected.value, expected.bound
        if actual.shape == value.shape and value.numel() > MOST_COMPARED and not program.knows(value):
            with self.tracer.paused():
                worst = expected.ratios(actual).flatten().topk(MOST_COMPARED).indices.sort().values
            bound = bound.expand_as(value)
            actual, value, bound = (tensor.flatten()[worst] for tensor in (actual, value, bound))
        with self.tracer.paused():
            between_runs = program.knows(value) and not program.knows(bound) and actual.shape == value.shape
            if between_runs and ((actual.cpu() - value).isnan() & bound.isfinite()).any():
                # Noise that was measured on NaN is no measure, so the script asks only for numbers.
                bound = bound.masked_fill(bound.isfinite(), torch.finfo(bound.dtype).max)
            value, bound = (
                t if program.knows(t) else t.detach().contiguous().clone() for t in (value, bound)
            )
            for stem, tensor in (("expected", value), ("allowed", bound)):
                if not program.knows(tensor):
                    program.call_it(tensor, program.define(stem, program.spell(tensor)))
            source = program.call("check", (what, actual, value, bound), {})
            self.comparisons.append(Comparison(violation, source, len(program.steps)))
