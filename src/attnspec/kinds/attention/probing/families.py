"""Turns away what is not softmax attention and never claimed to be."""

import math
from typing import Any

from attnspec.core.errors import AuditError
from attnspec.core.reasons import Source
from attnspec.infer.declarations import name_of, named_as
from attnspec.infer.vocabulary import names
from attnspec.kinds.attention.cases import AttentionCase
from attnspec.kinds.attention.probing.anchor import least_misfit
from attnspec.kinds.attention.signature import WRAPPER
from attnspec.kinds.attention.subject import Attend

FOREIGN = ("flax", "haiku", "equinox", "keras", "tf_keras", "tensorflow", "sonnet", "mlx", "paddle")


def foreign_framework(thing: Any) -> str | None:
    """The package of the base class that makes it a layer of another framework."""
    bases = (base for base in type(thing).__mro__ if base.__name__ in ("Module", "Layer"))
    packages = (base.__module__.partition(".")[0] for base in bases)
    return next((package for package in packages if package in FOREIGN), None)


def turn_away_foreign_modules(thing: Any) -> None:
    if framework := foreign_framework(thing):
        raise AuditError(
            f"{name_of(thing)} seems to be a module of {framework}, and only torch's modules are audited. "
            "Audit the function of q, k and v that it calls after its projections."
        )


def turn_away_other_functions(attend: Attend, anchor: AttentionCase) -> None:
    """A name alone turns nothing away: it must also be wrong as softmax attention."""
    function, name = attend.function, name_of(attend.function)
    if attend.options.kind or attend.options.like or named_as(function, "softmax"):
        return
    other = next((word for word in names("other_attention_word") if named_as(function, word)), None)
    if other and least_misfit(attend, anchor.but(scores="normal")):
        raise AuditError(
            f"By its name, {name} is {other} attention, and it does not compute softmax attention, which is "
            "all that is specified. To hold it to that all the same, pass --as attention."
        )
    has_the_names = (
        attend.signature.readable and attend.roles.because[attend.roles["q"]].source is not Source.FIT
    )
    says_so = has_the_names or any(named_as(function, word) for word in names("attention_word"))
    if not says_so and least_misfit(attend, anchor) == math.inf:
        raise AuditError(
            f"{name} does not seem to be attention: no name says so, and nothing that it returns has a row "
            f"for each query. If it is attention: {WRAPPER.format(name=name)}"
        )
