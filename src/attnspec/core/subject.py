"""A subject is an implementation bound to a kind, with the conventions and limits found by probing."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from attnspec.core import device
from attnspec.core.cases import Case, Space
from attnspec.core.errors import AuditError, Discard, Rejected, Violation
from attnspec.core.options import DTYPES, Options, require_one_of
from attnspec.core.trial import trial

if TYPE_CHECKING:
    from attnspec.diagnose.boundary import Boundary

C = TypeVar("C", bound=Case)
MOST_OVER_BUDGET = 100  # a limit such as "as many queries as keys" can turn a cheap case into a huge one


class Conventions(dict[str, str]):
    """The choices that a subject is held to. A choice that nothing settled reads as its first value."""

    def __init__(self, choices: Mapping[str, Collection[str]]) -> None:
        super().__init__()
        self.choices = choices
        self.pinned_by: dict[str, str] = {}

    def __missing__(self, name: str) -> str:
        return next(iter(self.choices[name]))

    def pin(self, name: str, value: str, source: str) -> None:
        require_one_of(name, value, self.choices[name])
        self[name], self.pinned_by[name] = value, source

    def candidates(self, name: str) -> list[str]:
        return [self[name]] if name in self.pinned_by else list(self.choices[name])

    @contextlib.contextmanager
    def supposing(self, **values: str) -> Iterator[None]:
        before = dict(self)
        self.update(values)
        try:
            yield
        finally:
            self.clear()
            self.update(before)

    def detect(self, name: str, misfit: Callable[[], float]) -> None:
        """Keep the candidate under which `misfit()` is least; the earliest wins a tie."""
        self[name] = min(self.candidates(name), key=lambda value: self.update({name: value}) or misfit())


@dataclass
class Limits:
    """What a subject does not take. Cases are moved inside these before they run."""

    refused: dict[frozenset[str], str] = field(default_factory=dict)  # features, alone or together → why
    sizes: dict[str, list[int]] = field(default_factory=dict)  # field → the only sizes it takes
    always: dict[str, Any] = field(default_factory=dict)  # field → its value when a case leaves it off
    most_work: int = sys.maxsize

    def refuse(self, *features: str, because: str) -> None:
        self.refused.setdefault(frozenset(features), because)

    def worth_telling(self) -> dict[str, str]:
        """What it raised on or was declared to lack. An option that it never had is told by its clause."""
        told = {" with ".join(sorted(features)): why for features, why in self.refused.items()}
        told = {name: why for name, why in told.items() if why.startswith(("raises", "declared", "it "))}
        return told | {name: f"only {', '.join(map(str, sizes))}" for name, sizes in self.sizes.items()}

    def allow(self, *features: str) -> bool:
        return self.reason_against(features) is None

    def reason_against(self, features: Collection[str]) -> str | None:
        for refused, why in self.refused.items():
            if refused.issubset(features):
                return f"{' with '.join(sorted(refused))}: {why}"
        return None

    def conflicts(self, case: Case) -> list[frozenset[str]]:
        features = frozenset(case.features())
        return [refused for refused in self.refused if features >= refused]


class Subject:
    """The interface that laws and the runner see. Each kind adds its own way to call it."""

    kind: ClassVar[str]
    choices: ClassVar[Mapping[str, Collection[str]]] = {}  # its conventions
    declarable: ClassVar[Collection[str]] = ()  # its other settings
    features: ClassVar[Collection[str]] = ()  # what --require and `without` may name, besides dtypes
    implies: ClassVar[Mapping[str, Collection[str]]] = {}  # what else --require means by a feature

    def __init__(self, options: Options) -> None:
        self.options = options
        self.conventions = Conventions(self.choices)
        self.limits = Limits()
        self.notes: list[str] = []  # anything else that the reader of a report should know
        for name, value in options.settings.items():
            require_one_of(f"{self.kind} setting", name, [*self.choices, *self.declarable, "without"])
            if name in self.choices:
                self.conventions.pin(name, value, "--set")
        without = options.settings.get("without", "").replace(",", " ").split()
        for feature in (*without, *options.require):
            require_one_of(f"{self.kind} feature", feature, [*self.features, *DTYPES])
        for feature in without:
            self.limits.refuse(feature, because="declared with --set")
        for dtype in DTYPES:
            if options.dtypes and dtype not in options.dtypes:
                self.limits.refuse(dtype, because="not among --dtype")
        lacking = [dtype for dtype in DTYPES if not device.holds(options.device, dtype)]
        if options.dtypes and set(options.dtypes) <= set(lacking):
            raise AuditError(f"The device {options.device!r} has no {lacking[0]}. Choose another --dtype.")
        for dtype in lacking:
            self.limits.refuse(dtype, because=f"it runs on {options.device}, which has no {dtype}")

    @property
    def pace(self) -> str:
        return self.conventions.get("pace", "fast")

    def may_use_tf32(self) -> bool:
        """Only a CUDA device has TF32, so elsewhere such errors are a fault unless the user pins it."""
        return self.options.device.startswith("cuda") and self.limits.allow("float32")

    def allow_for_tf32(self, *, convolutions: bool = False) -> None:
        """Libraries choose a kernel by shape, so one exact probe does not show that the next will be."""
        unsettled = self.may_use_tf32() and "float32_products" not in self.conventions.pinned_by
        if unsettled and device.rounds_to_tf32(self.options.device, convolutions=convolutions):
            self.conventions.pin("float32_products", "tf32", "torch's settings")

    def roomy(self, case: Case) -> dict[str, Any]:
        """Sizes for `case` that hide no fault. A subject that compiles gets those that probing gave it."""
        if self.pace != "compiled":
            return case.roomy()
        return {name: size for name, size in case.shared_shapes()[0].items() if name != "dtype"}

    def declared_size(self, name: str) -> int | None:
        value = self.options.settings.get(name)
        if value is not None and not (value.isdecimal() and int(value) > 0):
            raise AuditError(f"{name} must be a positive whole number, not {value!r}.")
        return None if value is None else int(value)

    def exercise(self, case: Any) -> object:
        """Call the subject on `case` in every way that the case asks for."""
        raise NotImplementedError

    def assert_agrees(self, case: Any) -> None:
        """Compare the subject with the oracle on any case at all, if this kind can."""
        raise Discard

    def explain(self, case: Any, boundary: "Boundary") -> str | None:
        """The named fault that accounts for a failure of `assert_agrees`, once fresh inputs confirm it."""
        return None

    def unsteadiness(self, case: Any) -> str | None:
        """What else than `case` decides its result, if anything does: chance, or an earlier call."""
        return None

    def illustrate(self, case: Any) -> dict[str, Any]:
        """Anything more that a report should show beside a counterexample."""
        return {}

    def refusal(self, case: Case) -> str | None:
        """Why the subject does not take `case`. A wrong answer is no refusal: the laws judge it."""
        if reason := self.limits.reason_against(case.features()):
            return reason
        try:
            with trial(case):
                self.exercise(case)
        except Rejected as rejection:
            return str(rejection)
        except Violation:
            pass
        return None

    def learn_refusals(self, anchor: Case, probes: Mapping[str, Mapping[str, Any]], together: int) -> None:
        """Try each set of `together` features on top of a case that the subject takes."""
        for features in combinations(probes, together):
            case = self.adapt(anchor.but(**{k: v for name in features for k, v in probes[name].items()}))
            untried = case.features().keys() >= set(features) and not self.limits.conflicts(case)
            if untried and (reason := self.refusal(case)):
                self.limits.refuse(*features, because=reason)

    def adapt(self, case: C) -> C:
        """Move sizes to the nearest that the subject takes, and turn on what it cannot do without."""
        changes = {name: value for name, value in self.limits.always.items() if not getattr(case, name)}
        for name, sizes in self.limits.sizes.items():
            if (size := getattr(case, name)) is not None and size not in sizes:
                changes[name] = next((larger for larger in sizes if larger > size), sizes[-1])
        return case.but(**changes) if changes else case

    def takes(self, case: Case) -> bool:
        return self.adapt(case) == case and not self.limits.conflicts(case)

    def fit(self, case: Case, space: Space, keep: str = "") -> Case | None:
        """The nearest case of `space` that the subject takes, leaving the field `keep` alone."""
        case = self.sized(case, space)
        while conflicts := self.limits.conflicts(case):
            for other in self.alternatives(case, conflicts, space, keep):
                if len(self.limits.conflicts(other)) < len(conflicts):
                    case = other
                    break
            else:
                return None
        affordable = case.work() <= min(self.limits.most_work, MOST_OVER_BUDGET * space.work)
        return case if affordable and (not space.needs or case.features().keys() >= space.needs) else None

    def sized(self, case: Case, space: Space) -> Case:
        trimmed = (case := self.adapt(case)).within(min(space.work, self.limits.most_work))
        return case if trimmed is case else self.adapt(trimmed)

    def alternatives(
        self, case: Case, conflicts: list[frozenset[str]], space: Space, keep: str
    ) -> Iterator[Case]:
        features = case.features()
        wanted = space.needs & features.keys()
        for feature in reversed(features):
            if any(feature in conflict for conflict in conflicts):
                for name in features[feature]:
                    for value in space.axes.get(name, ()) if name != keep else ():
                        other = self.sized(case.but(**{name: value}), space)
                        if other.features().keys() >= wanted:
                            yield other
