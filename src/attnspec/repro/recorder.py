"""Replays a case, and writes down every call of the subject and what the law then compared."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import _cur_sdpa_kernel_backends as sdpa_backends

from attnspec.core.autodiff import Returned, tensors_in
from attnspec.core.cases import Case
from attnspec.core.compare import Bounded
from attnspec.core.trial import Monitor, monitor
from attnspec.frameworks.detect import Bridge
from attnspec.infer.signatures import parameters_of
from attnspec.kinds.decoder import cache
from attnspec.repro.models import Models
from attnspec.repro.program import Program, Source
from attnspec.repro.tracer import Tracer

MOST_COMPARED = 16  # elements of a constant expectation; the worst are kept


class Stopped(BaseException):
    """The first call is written down, and must not run."""


class Recorder(Monitor):
    def __init__(self, subject: Any, fresh: Any, case: Case, *, dry: bool) -> None:
        self.subject, self.case, self.dry = subject, case, dry
        self.program = Program()
        self.tracer = Tracer(self.program)
        self.models = Models(self.program, subject, fresh)
        self.outer = monitor.get()
        self.backends = sdpa_backends()
        self.comparison: tuple[Source, int] | None = None  # the latest that failed, and the steps before it

    def starting(self, case: Case) -> None:
        self.outer.starting(case)

    def calling(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.dry else self.outer.calling()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        subject, call, cross, gradients = self.subject, nn.Module.__call__, Bridge.call, Returned.gradients
        with contextlib.ExitStack() as stack:

            def swap(holder: Any, name: str, stand_in: Any) -> None:
                stack.enter_context(mock.patch.object(holder, name, stand_in))

            swap(nn.Module, "__call__", lambda m, /, *a, **k: self.call(m, functools.partial(call, m), a, k))
            swap(Returned, "gradients", lambda returned, flows: self.backward(gradients, returned, flows))
            swap(Bridge, "call", lambda b, f, /, *a, **k: self.call(f, functools.partial(cross, b, f), a, k))
            if subject.kind == "decoder":
                opener = functools.partial(cache.open_cache, subject)
                swap(cache, "open_cache", lambda _, module, batch: self.open_cache(opener, module, batch))
            stack.callback(monitor.reset, monitor.set(self))
            with self.tracer:
                yield

    def call(self, callee: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.tracer.active:  # a part of the subject
            return run(*args, **kwargs)
        program = self.program
        with self.tracer.paused():
            if (name := self.models.name(callee)) is None:
                return run(*args, **kwargs)
            seat = getattr(callee, "forward", callee)
            if getattr(self.subject, "world_size", 0) and isinstance(seat, functools.partial):
                kwargs = seat.keywords | kwargs
            named = [*zip(parameters_of(callee) or ["x"] * len(args), args, strict=False), *kwargs.items()]
            for parameter, value in named:
                if isinstance(value, Tensor) and not program.knows(value):
                    program.call_it(value, program.define(parameter, program.spell(value)))
            result_name = program.define("result", program.call(name, args, kwargs), calls=True)
            program.surround(self.contexts())
            if self.dry:
                self.blind_backward(result_name, tensors_in([args, kwargs]))
                raise Stopped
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
            contexts.append(f"sdpa_kernel([{', '.join(f'SDPBackend.{b.name}' for b in backends)}])")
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

    def blind_backward(self, result: str, given: list[Tensor]) -> None:
        if leaves := [tensor for tensor in given if tensor.requires_grad]:
            spelt, first = self.program.spell(leaves), f"tensors({result})[0]"
            self.program.do(lambda: f"gradients([{first}], [torch.ones_like({first})], {spelt()})")

    def backward(self, run: Callable[..., Any], returned: Returned, flows: Mapping[int, Tensor]) -> Any:
        program, leaves = self.program, list(returned.leaves.values())
        with self.tracer.paused():
            outputs = [returned.tensors[index] for index in flows]
            if not all(map(program.knows, outputs + leaves)):
                return run(returned, flows)
            for flow in flows.values():
                if not program.knows(flow):
                    program.call_it(flow, program.define("upstream", program.spell(flow)))
            source = program.call("gradients", (outputs, list(flows.values()), leaves), {})
            name = program.define("grads", source, calls=True)
            found = run(returned, flows)
            for index, gradient in enumerate(found.values()):
                program.call_it(gradient, f"{name}[{index}]")
            return found

    def open_cache(self, opener: Callable[..., Any], module: nn.Module, batch: int) -> Any:
        """An opener builds a cache from literals and from calls that `filled` makes."""
        program = self.program

        def watch(frame: Any, event: str, made: Any) -> None:
            if event == "return" and frame.f_code.co_name == "filled" and "arguments" in frame.f_locals:
                maker = frame.f_locals["function"].__name__
                home = f"sys.modules[type({name}).__module__]"
                maker = f"{name if hasattr(module, maker) else home}.{maker}"
                source = program.call(maker, (), frame.f_locals["arguments"])
                self.learn(made, program.define("cache", source, effect=True))

        with self.tracer.paused():
            name, profiler = self.models.name(module), sys.getprofile()
            sys.setprofile(watch)
            try:
                opened = opener(module, batch)
            finally:
                sys.setprofile(profiler)
            if opened is not None and not program.knows(opened):
                self.learn(opened, program.define("cache", program.spell(opened)))
            return opened

    def mismatch(self, violation: Any, actual: Tensor | None, expected: Bounded, what: str) -> None:
        program = self.program
        if actual is None or not (program.knows(actual) or program.knows(expected.value)):
            self.comparison = None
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
            self.comparison = program.call("check", (what, actual, value, bound), {}), len(program.steps)
