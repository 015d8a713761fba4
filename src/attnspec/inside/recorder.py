"""Records every operation of a call on a tape, each with the subject's line and the module that ran it."""

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from attnspec.core.autodiff import tensors_in
from attnspec.core.raising import SUBJECTS_OF_OURS
from attnspec.core.torch_private import Dispatching, Operator, loaded_dynamo, schema_of, unrecorded
from attnspec.inside.tape import OPAQUE, Call, Step, Tape, Value
from attnspec.inside.unfused import unfused
from attnspec.inside.variables import Watcher

PLUMBING = ("torch", "einops", "einx", "opt_einsum", "contextlib", "attnspec")  # whose lines explain nothing
LARGEST_COPIED = 2**16  # bytes of a weight or a buffer; a larger one is only referred to
ANGLES = ("cos", "sin", "polar")  # a table of these turns its operand, however its frequencies were learnt
REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "std_mean", "logsumexp"}
REDUCTIONS |= {"linalg_vector_norm", "norm", "all", "any"}


class Place(NamedTuple):
    """Tensors that agree in all this are one tensor, however they were made."""

    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugated: bool

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, self.offset)


def place_of(tensor: Tensor) -> Place:
    layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    return Place(tensor.untyped_storage().data_ptr(), *layout, tensor.dtype, tensor.is_conj())


@cache
def name_of(operator: Operator) -> str:
    return str(operator.overloadpacket.__name__).strip("_")


@cache
def written_by(operator: Operator) -> tuple[tuple[int, str], ...]:
    """The place and the name of each argument that it writes to."""
    schema = schema_of(operator)
    arguments = enumerate(schema.arguments if schema else ())
    return tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write)


def outcome(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, list[Tensor]]:
    """What it returns, and the tensors that it wrote to."""
    given = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_by(operator)]
    return operator(*args, **kwargs), tensors_in(given)


def results_of(returned: Any, written: list[Tensor]) -> list[Tensor]:
    results = tensors_in(returned)
    return results + [tensor for tensor in written if not any(tensor is result for result in results)]


def replayed(operator: Operator, *args: Any, **kwargs: Any) -> list[Tensor]:
    """A copy has other strides than its original, so what was a view of that may have to be a copy."""
    given, name = list(args), name_of(operator)
    for at, keyword in written_by(operator):
        holder, key = (given, at) if at < len(given) else (kwargs, keyword)
        if isinstance(tensor := holder[key], Tensor):  # type: ignore[index]
            holder[key] = tensor.clone()  # type: ignore[index]
    if name in ("view", "unsafe_view", "view_as_complex"):
        given[0] = given[0].contiguous()
    return results_of(*outcome(operator, given, kwargs))


def overwritten(old: Tensor, new: Tensor, *, sources: Tensor) -> list[Tensor]:
    return [torch.where(sources >= 0, new.flatten()[sources], old)]


def overlap(reader: Place, writer: Place, storage: Tensor) -> Tensor:
    """For each element of one view of a storage, its index in another view, or -1."""
    slots = torch.full((storage.untyped_storage().nbytes() // storage.element_size(),), -1)
    written = writer.of(slots)
    written.copy_(torch.arange(written.numel()).view(written.shape))
    return reader.of(slots).to(storage.device)


def is_unchanged(before: Tensor, now: Tensor) -> bool:
    return before.equal(now) or bool(((before == now) | (before.isnan() & now.isnan())).all())


class Recorder(Dispatching):  # type: ignore[no-untyped-call]
    def __init__(self, thing: object, live: Iterable[Tensor], learnt: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        parts = thing.named_modules() if isinstance(thing, nn.Module) else ()
        self.paths = {part: path for path, part in parts}
        self.stack = [Call("", thing if isinstance(thing, nn.Module) else None)]
        self.tape = Tape(calls=list(self.stack))
        self.learnt = {place_of(weight).storage: frozenset([name]) for name, weight in learnt.items()}
        self.live = {place_of(tensor).storage for tensor in live}
        self.latest: dict[Place, tuple[Value, int]] = {}  # with the number of writes that it reflects
        self.writes: dict[int, list[tuple[Place, Value]]] = defaultdict(list)  # to each storage
        self.storages: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice
        self.copies: dict[int, torch.UntypedStorage] = {}  # of each, since it was last written
        self.older: set[int] = set()  # storages that were there before the pass

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            if (pieces := unfused(operator, args, kwargs)) is not NotImplemented:
                return pieces
        inputs: list[Value] = []
        noted_args = tuple(self.noted(given, inputs) for given in args)
        noted_kwargs = {name: self.noted(given, inputs) for name, given in kwargs.items()}
        places = {place_of(tensor) for tensor in tensors_in(args[:1])}
        returned, written = outcome(operator, args, kwargs)
        results, name = results_of(returned, written), name_of(operator)
        is_as_it_was = len(results) == 1 and not written and place_of(results[0]) in places
        if is_as_it_was and name not in ("transpose", "permute"):  # which then take the wrong axes
            return returned
        if "empty" in name:
            results[0].zero_()  # or a replay would differ
        step = self.step(name, partial(replayed, operator), noted_args, noted_kwargs, inputs)
        if name.endswith("_like") or name.startswith("new_"):  # it takes only the form of its argument
            step.inputs = []
        step.pointwise = torch.Tag.pointwise in operator.tags
        step.reduces = name in REDUCTIONS and not step.pointwise
        changed = [one for one in written if one.numel() and torch.Tag.inplace_view not in operator.tags]
        for tensor in changed:
            self.copies.pop(place_of(tensor).storage, None)
        self.append(step, results)
        for tensor in changed:
            place = place_of(tensor)
            self.writes[place.storage].append((place, value := self.latest[place][0]))
            self.hold(tensor, value)
        return returned

    def noted(self, given: Any, inputs: list[Value]) -> Any:
        if isinstance(given, Tensor):
            inputs.append(self.value_of(given))
            return inputs[-1]
        return [self.noted(part, inputs) for part in given] if isinstance(given, list | tuple) else given

    def value_of(self, tensor: Tensor) -> Value:
        """What it holds now, which may have been written through another view of its storage."""
        storage = (place := place_of(tensor)).storage
        if place not in self.latest:
            if storage not in self.storages:
                self.older.add(storage)
            learnt = self.learnt.get(storage, frozenset())
            return self.hold(tensor, Value(self.copy_of(tensor), live=storage in self.live, learnt=learnt))
        value, reflected = self.latest[place]
        for writer, new in self.writes[storage][reflected:]:
            function = partial(overwritten, sources=overlap(place, writer, tensor))
            step = self.step("overwritten", function, (value, new), {}, [value, new])
            step.lines, step.origin = (new.step.lines, new.step.origin) if new.step else ((), ())
            [value] = self.append(step, [tensor])
            if writer.dtype == place.dtype and writer is not self.writes[storage][-1][0]:
                [value.tensor] = function(*step.arguments({})[0])
        if storage not in self.older and not is_unchanged(value.tensor, tensor):
            self.copies.pop(storage, None)
            [value] = self.append(self.step(OPAQUE, list, (), {}, []), [tensor])
        return value

    def held_by(self, tensor: Tensor) -> Value | None:
        """Its value if it has one already. Under `vmap`, a tensor has no storage to tell by."""
        with contextlib.suppress(RuntimeError):
            return self.latest[place][0] if (place := place_of(tensor)) in self.latest else None
        return None

    def copy_of(self, tensor: Tensor) -> Tensor:
        """All the views of a storage share one copy of it."""
        place, storage = place_of(tensor), tensor.untyped_storage()
        if place.storage in self.older and storage.nbytes() > LARGEST_COPIED:
            return tensor.detach()
        if place.storage not in self.copies:
            self.copies[place.storage] = storage.clone()  # type: ignore[no-untyped-call]
        copy = tensor.new_empty(0).set_(self.copies[place.storage], place.offset, place.shape, place.strides)
        return copy.conj() if place.conjugated else copy

    def hold(self, tensor: Tensor, value: Value) -> Value:
        place = place_of(tensor)
        self.storages[place.storage] = tensor.untyped_storage()
        self.latest[place] = value, len(self.writes[place.storage])
        return value

    def step(
        self, name: str, function: Callable[..., list[Tensor]], args: Any, kwargs: Any, inputs: list[Value]
    ) -> Step:
        lines, origin = stack_of_lines()
        return Step(len(self.tape.steps), name, function, args, kwargs, inputs, self.stack[-1], lines, origin)

    def append(self, step: Step, results: list[Tensor]) -> list[Value]:
        live = step.name == OPAQUE or any(value.live for value in step.inputs)
        learnt = frozenset[str]().union(
            *(v.learnt for v in step.inputs if not live and step.name not in ANGLES)
        )
        for value in step.inputs:
            value.readers.append(step)
        step.results = [self.hold(one, Value(self.copy_of(one), step, live, learnt)) for one in results]
        self.tape.steps.append(step)
        return step.results

    def entering(self, module: nn.Module, _given: Any) -> None:
        path = self.paths.get(module, self.stack[-1].path)
        self.stack.append(Call(path, module, self.stack[-1]))
        self.tape.calls.append(self.stack[-1])

    def leaving(self, module: nn.Module, _given: Any, returned: Any) -> None:
        if len(self.stack) > 1 and self.stack[-1].module is module:
            self.note_returned(self.stack.pop(), returned)

    def note_returned(self, call: Call, returned: Any) -> None:
        with unrecorded():
            call.returned = [self.value_of(tensor) for tensor in tensors_in(returned)]

    def finish(self) -> Tape:
        """Whatever outlives our hold on it was returned, cached or kept for display."""
        storages = {address: weakref.ref(storage) for address, storage in self.storages.items()}
        self.storages.clear()
        for place, (value, _) in self.latest.items():
            value.kept = storages[place.storage]() is not None
        return self.tape


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_own(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] not in PLUMBING or module_of(frame).startswith(SUBJECTS_OF_OURS)


def stack_of_lines() -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The lines of the subject's own code, or of torch's if it has none, and how far each frame has got."""
    own, torchs, origin = [], [], []
    frame = inspect.currentframe()
    while frame and frame.f_code is not record.__code__:
        if is_own(frame):
            own.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            origin.append(frame.f_lasti)
        elif (
            not own
            and module_of(frame).startswith("torch.nn")
            and not frame.f_code.co_name.endswith("call_impl")
        ):
            torchs.append(frame)
        frame = frame.f_back
    return tuple(own or (f"{one.f_code.co_filename}:{one.f_lineno}" for one in torchs)), tuple(origin)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Compiled code and torch's fused layers would hide their operations."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager") if loaded_dynamo() else contextlib.nullcontext():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


def record(
    thing: object, call: Callable[[], Any], live: Iterable[Tensor], learnt: Mapping[str, Tensor]
) -> tuple[Any, Tape]:
    """Make the `call` of `thing`, whose tokens are `live` and whose weights are `learnt`."""
    recorder = Recorder(thing, live := list(live), learnt)
    recorder.tape.given = [recorder.value_of(tensor) for tensor in live]
    entering = register_module_forward_pre_hook(recorder.entering)
    leaving = register_module_forward_hook(recorder.leaving, always_call=True)
    watcher = Watcher(recorder.held_by, is_own)
    recorder.tape.namings = watcher.namings
    with entering, leaving, plainly(), watcher.watching(), recorder:
        returned = call()
        recorder.note_returned(recorder.stack[0], returned)
    return returned, recorder.finish()
