"""A subject is an implementation that can be called on the cases of its kind, under a contract."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, TypeVar

from attnspec.core import device
from attnspec.core.cases import Case
from attnspec.core.choices import Conventions, Roles
from attnspec.core.contract import Choice, Contract, Layer, Offer, Sizes
from attnspec.core.errors import AuditError, Discard
from attnspec.core.limits import Limit, Limits
from attnspec.core.options import DTYPES, Options, require_one_of
from attnspec.core.reasons import by_fit, by_user

C = TypeVar("C", bound=Case)
SHARED_SETTINGS = ("without", "takes", "refuses")
SETTINGS_FOR_EACH = ("role.", "sizes.")  # followed by a parameter, or by a field of the case


class Subject:
    """Probing fills in one subject and hands over its `contract()`. The laws get a new one that signs it."""

    kind: ClassVar[str]
    choices: ClassVar[Mapping[str, Collection[str]]] = {}  # its conventions
    rare: ClassVar[Mapping[tuple[str, str], str]] = {}  # choices that few libraries make, each in words
    declarable: ClassVar[Collection[str]] = ()  # its other settings
    features: ClassVar[Collection[str]] = ()  # what --require and `without` may name, besides dtypes
    implies: ClassVar[Mapping[str, Collection[str]]] = {}  # what else --require means by a feature

    def __init__(self, options: Options) -> None:
        self.options = options
        self.thing: Any = None  # as the user gave it
        self.conventions = Conventions(self.choices, heed_names=options.heed_names)
        self.roles = Roles()
        self.limits = Limits()
        self.offers: list[Offer] = []
        self.plain: frozenset[str] = frozenset()
        self.unexercised: list[str] = []
        self.caveats: list[str] = []  # what the verdict does not cover, for the verdict's own line
        self.notes: list[str] = []  # anything else that the reader of a report should know
        self.found_layers: list[Layer] = []
        self.read_settings()
        self.leave_out_dtypes()

    def read_settings(self) -> None:
        known = [*self.choices, *self.declarable, *SHARED_SETTINGS]
        for name, value in self.options.settings.items():
            if not name.startswith(SETTINGS_FOR_EACH):
                require_one_of(f"{self.kind} setting", name, known)
            if name in self.choices:
                self.conventions.pin(name, value, by_user("--set"))
        for feature in (*self.options.listed("without"), *self.options.listed("takes")):
            require_one_of(f"{self.kind} feature", feature, [*self.features, *DTYPES])
        for feature in self.options.listed("without"):
            self.limits.refuse(feature, because=by_user("declared with --set"))

    def leave_out_dtypes(self) -> None:
        asked, where = self.options.dtypes, self.options.device
        for dtype in DTYPES:
            if asked and dtype not in asked:
                self.limits.refuse(dtype, because=by_user("not among --dtype"))
        lacking = [dtype for dtype in DTYPES if not device.holds(where, dtype)]
        if asked and set(asked) <= set(lacking):
            raise AuditError(f"The device {where!r} has no {lacking[0]}. Choose another --dtype.")
        for dtype in lacking:
            self.limits.refuse(dtype, because=by_user(f"it runs on {where}, which has no {dtype}"))

    def contract(self) -> Contract:
        limits, pinned_by = self.limits, self.conventions.pinned_by
        return Contract(
            kind=self.kind,
            roles=tuple(
                Choice(name, role, self.roles.because.get(name)) for role, name in self.roles.items()
            ),
            conventions=tuple(Choice(n, value, pinned_by.get(n)) for n, value in self.conventions.items()),
            limits=tuple(Limit(features, because) for features, because in limits.refused.items()),
            sizes=tuple(Sizes(n, tuple(taken), limits.sizes_because[n]) for n, taken in limits.sizes.items()),
            always=tuple(limits.always.items()),
            most_work=limits.most_work,
            offers=tuple(self.offers),
            plain=self.plain,
            unexercised=tuple(self.unexercised),
            caveats=tuple(self.caveats),
            notes=tuple(self.notes),
            layers=tuple(self.found_layers),
            form=self.form(),
        )

    def sign(self, contract: Contract) -> None:
        self.roles.clear()
        self.roles.update({role.value: role.name for role in contract.roles})
        self.roles.because = {role.name: role.because for role in contract.roles if role.because}
        self.conventions.clear()
        self.conventions.update({choice.name: choice.value for choice in contract.conventions})
        self.conventions.pinned_by = {c.name: c.because for c in contract.conventions if c.because}
        self.limits = Limits(
            refused={limit.features: limit.because for limit in contract.limits},
            always=dict(contract.always),
            most_work=contract.most_work,
        )
        for sizes in contract.sizes:
            self.limits.restrict(sizes.name, sizes.taken, sizes.because)
        self.offers, self.plain = list(contract.offers), contract.plain
        self.unexercised, self.caveats = list(contract.unexercised), list(contract.caveats)
        self.notes, self.found_layers = list(contract.notes), list(contract.layers)
        self.take_form(contract.form)

    def form(self) -> object:
        """What probing found out about how to call it, beyond roles and conventions. It must pickle."""
        return None

    def take_form(self, form: Any) -> None:
        """The inverse of `form`."""

    @property
    def owed(self) -> frozenset[str]:
        """The features on which an accident is a failure."""
        return self.plain.union(*({offer.feature, *offer.forms} for offer in self.offers))

    def limit_on(self, feature: str) -> Limit | None:
        return self.limits.against([feature, *self.implies.get(feature, ())])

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
            self.conventions.pin("float32_products", "tf32", by_fit("torch's settings"))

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

    def adapt(self, case: C) -> C:
        """Move sizes to the nearest that the subject takes, and turn on what it cannot do without."""
        changes = {name: value for name, value in self.limits.always.items() if not getattr(case, name)}
        for name, sizes in self.limits.sizes.items():
            if (size := getattr(case, name)) is not None and size not in sizes:
                changes[name] = next((larger for larger in sizes if larger > size), sizes[-1])
        return case.but(**changes) if changes else case

    def takes(self, case: Case) -> bool:
        return self.adapt(case) == case and not self.limits.conflicts(case)
