"""An executable specification of attention, and an auditor for its implementations."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnspec.api import assert_conforms as assert_conforms
    from attnspec.api import audit as audit
    from attnspec.core.compare import Bounded as Bounded
    from attnspec.core.compare import assert_within as assert_within
    from attnspec.core.errors import AuditError as AuditError
    from attnspec.core.errors import assume as assume
    from attnspec.core.laws import law as law
    from attnspec.kinds.attention.close import assert_attention_close as assert_attention_close
    from attnspec.report.model import Report as Report
    from attnspec.suites import suite as suite

# Imported on first use: pytest loads this package in every run, related or not.
HOMES = {
    "AuditError": "core.errors",
    "Bounded": "core.compare",
    "Report": "report.model",
    "assert_attention_close": "kinds.attention.close",
    "assert_conforms": "api",
    "assert_within": "core.compare",
    "assume": "core.errors",
    "audit": "api",
    "law": "core.laws",
    "suite": "suites",
}
__all__ = list(HOMES)


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'attnspec' has no attribute {name!r}")
    return getattr(importlib.import_module(f"attnspec.{HOMES[name]}"), name)
