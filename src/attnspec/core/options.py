"""What the user asked for, validated before any work starts."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnspec.core.bridges import bridges
from attnspec.core.errors import AuditError
from attnspec.core.kind import kinds

DTYPES = ("float32", "float64", "float16", "bfloat16")
EFFORTS = ("quick", "standard", "deep")
FRAMEWORKS = ("torch", *bridges())
PACES = ("fast", "compiled", "slow")
LIKES = ("torch", "flash-attn", "xformers", "jax", "onnx", "transformers")


def require_one_of(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise AuditError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices)}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    kind: str | None = None
    like: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    device: str = "cpu"
    effort: str = "standard"
    seed: int = 0
    timeout: float = 60.0
    require: tuple[str, ...] = ()
    against: Any = None  # the original that a port is compared with: a target, or a live object
    example: Any = None  # a real call: a target or a live value, and an `Example` once the target is built
    strict: bool = False
    properties: tuple[str, ...] = ()  # folders of the user's own laws
    expected_failures: Mapping[str, str] = field(default_factory=dict)  # clause → reason
    reproduce: str | None = None  # the target, when each finding is to carry a script that loads it
    heed_names: bool = True  # if not, conventions are detected even where a declaration or an API pins them

    def __post_init__(self) -> None:
        if self.kind is not None:
            require_one_of("kind", self.kind, kinds())
        if self.like is not None:
            require_one_of("API", self.like, LIKES)
        for dtype in self.dtypes:
            require_one_of("dtype", dtype, DTYPES)
        require_one_of("effort", self.effort, EFFORTS)
        if not 0 < self.timeout <= 1e6:
            raise AuditError(f"The timeout must be between 0 and 1e6 seconds, not {self.timeout}.")
        for folder in self.properties:
            if not Path(folder).is_dir():
                raise AuditError(
                    f"There is no folder {folder}. `properties` lists folders of property files."
                )
        for clause_id, reason in self.expected_failures.items():
            if not (isinstance(reason, str) and reason.strip()):
                raise AuditError(f"The expected failure of {clause_id} needs a reason.")

    def listed(self, setting: str) -> tuple[str, ...]:
        return names(self.settings.get(setting, ""))

    def each(self, prefix: str) -> dict[str, str]:
        """The settings `PREFIX.NAME`, by name."""
        split = ((key.partition("."), value) for key, value in self.settings.items())
        return {name: value for (head, _, name), value in split if head == prefix and name}

    def require_known_clauses(self, known: Collection[str]) -> None:
        for clause_id in (name for name in self.require if "." in name):
            require_one_of("required clause", clause_id, known)
        for clause_id in self.expected_failures:
            require_one_of("clause in expected_failures:", clause_id, known)


def options_from(
    *,
    settings: Mapping[str, object] | None = None,
    dtypes: Iterable[object] | str = (),
    device: object = "cpu",
    require: Iterable[str] | str = (),
    properties: Iterable[Path | str] | Path | str = (),
    expected_failures: Mapping[str, str] | None = None,
    jobs: int | None = None,
    **rest: Any,
) -> Options:
    """Options from the looser forms in which people write them. `jobs` is only checked."""
    if jobs is not None and not 1 <= jobs <= 256:
        raise AuditError(f"The number of jobs must be between 1 and 256, not {jobs}.")
    if not isinstance(expected_failures, Mapping | None):
        raise AuditError('expected_failures gives each clause a reason: {"attention.output": "why"}.')
    return Options(
        settings={name: ",".join(map(str, listed(value))) for name, value in dotted(settings or {}).items()},
        dtypes=tuple(name.removeprefix("torch.") for name in names(dtypes)),
        device=str(device),
        require=names(require),
        properties=tuple(dict.fromkeys(str(Path(folder).resolve()) for folder in listed(properties))),
        expected_failures=dict(expected_failures or {}),
        **rest,
    )


def dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `role.mask = ...` as a table inside the table."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {key: value}
    return flat


def listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def names(given: Iterable[object] | str) -> tuple[str, ...]:
    return tuple(name for item in listed(given) for name in str(item).replace(",", " ").split())


def parse_settings(assignments: Collection[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not name or not value:
            raise AuditError(f"A setting is written NAME=VALUE, not {assignment!r}.")
        if settings.setdefault(name, value) != value:
            raise AuditError(f"{name} is set twice, to {settings[name]!r} and to {value!r}.")
    return settings
