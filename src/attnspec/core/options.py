"""What the user asked for, validated before any work starts."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from attnspec.core.errors import AuditError

KINDS = ("attention", "mha", "decoder", "siglip")
DTYPES = ("float32", "float64", "float16", "bfloat16")
EFFORTS = ("quick", "standard", "deep")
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
    strict: bool = False
    reproduce: str | None = None  # the target, when each finding is to carry a script that loads it

    def __post_init__(self) -> None:
        if self.kind is not None:
            require_one_of("kind", self.kind, KINDS)
        if self.like is not None:
            require_one_of("API", self.like, LIKES)
        for dtype in self.dtypes:
            require_one_of("dtype", dtype, DTYPES)
        require_one_of("effort", self.effort, EFFORTS)
        if not 0 < self.timeout <= 1e6:
            raise AuditError(f"The timeout must be between 0 and 1e6 seconds, not {self.timeout}.")


def parse_settings(assignments: Collection[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for assignment in assignments:
        name, _, value = (part.strip() for part in assignment.partition("="))
        if not name or not value:
            raise AuditError(f"A setting is written NAME=VALUE, not {assignment!r}.")
        if settings.setdefault(name, value) != value:
            raise AuditError(f"{name} is set twice, to {settings[name]!r} and to {value!r}.")
    return settings
